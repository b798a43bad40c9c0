"""The assistant, as a plain loop on the official `openai` SDK.

python -m examples.call_centre.assistant CUSTOMER QUESTION   takes a call
python -m examples.call_centre.assistant                     finishes what other workers left

Both read the gateway's address and a token from GATEWAY_URL and GATEWAY_TOKEN.
"""

import json
import os
import sys
from urllib.parse import quote

import httpx2
from openai import OpenAI

from effect_client import Client, Run
from effect_client.hooks.httpx2 import Transport

OPENAI = "https://api.openai.com/v1"
INSTRUCTIONS = "Look up the customer's policy, arrange a callback, and then answer."
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {
                "type": "object",
                "properties": {each: {"type": "string"} for each in parameters},
            },
        },
    }
    for name, parameters in {"look_up_policy": [], "create_callback": ["note"]}.items()
]
MAX_TURNS = 10


def build(client: Client):
    http = httpx2.Client(transport=Transport(client, {"openai": OPENAI}))
    model = OpenAI(api_key="unused", base_url=OPENAI, http_client=http)

    @client.durable
    def take_call(run: Run, customer: str, question: str) -> str:
        messages = [
            {"role": "system", "content": INSTRUCTIONS},
            {"role": "user", "content": f"Customer {customer}: {question}"},
        ]
        for _ in range(MAX_TURNS):
            with model.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as said:
                message = said.get_final_completion().choices[0].message
            if not message.tool_calls:
                return message.content
            messages.append(message.model_dump(exclude_none=True))
            for call in message.tool_calls:
                if call.function.name == "look_up_policy":
                    answer = run.call("crm", "GET", f"/policies/{quote(customer, safe='')}")
                else:
                    note = json.loads(call.function.arguments)["note"]
                    task = {"customer": customer, "note": note}
                    answer = run.call("crm", "POST", "/callbacks", json=task)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": answer.text})
        return "Please hold for an adviser."

    return take_call


if __name__ == "__main__":
    with Client(os.environ["GATEWAY_URL"], os.environ["GATEWAY_TOKEN"]) as client:
        take_call = build(client)
        match sys.argv[1:]:
            case []:
                client.work()
            case [customer, question]:
                print(take_call(f"call-{customer}", customer, question))
            case _:
                sys.exit(__doc__)
