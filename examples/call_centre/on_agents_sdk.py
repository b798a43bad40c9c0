"""The same assistant on OpenAI's Agents SDK. Only its HTTP clients know of the gateway."""

from urllib.parse import quote

import httpx2
from agents import (
    Agent,
    OpenAIChatCompletionsModel,
    RunConfig,
    RunContextWrapper,
    Runner,
    function_tool,
)
from openai import AsyncOpenAI

from effect_client import AsyncClient, AsyncRun
from effect_client.hooks.httpx2 import AsyncTransport
from examples.call_centre.assistant import INSTRUCTIONS, OPENAI

CRM = "https://crm.example.com/api"


def build(client: AsyncClient):
    http = httpx2.AsyncClient(transport=AsyncTransport(client, {"openai": OPENAI, "crm": CRM}))

    @function_tool
    async def look_up_policy(customer: RunContextWrapper[str]) -> str:
        """The customer's policy."""
        return (await http.get(f"{CRM}/policies/{quote(customer.context, safe='')}")).text

    @function_tool
    async def create_callback(customer: RunContextWrapper[str], note: str) -> str:
        """Ask an adviser to call the customer."""
        task = {"customer": customer.context, "note": note}
        return (await http.post(f"{CRM}/callbacks", json=task)).text

    openai = AsyncOpenAI(api_key="unused", base_url=OPENAI, http_client=http)
    agent = Agent(
        "assistant",
        instructions=INSTRUCTIONS,
        model=OpenAIChatCompletionsModel("any", openai),
        tools=[look_up_policy, create_callback],
    )

    @client.durable
    async def take_call(run: AsyncRun, customer: str, question: str) -> str:
        said = f"Customer {customer}: {question}"
        quiet = RunConfig(tracing_disabled=True)
        return (await Runner.run(agent, said, context=customer, run_config=quiet)).final_output

    return take_call
