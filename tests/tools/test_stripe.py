"""Stripe's own SDK through the gateway, by docs/stripe.md, to a look-alike that ignores keys."""

import os
import re
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import pytest
import requests
import stripe

from tests import ROOT
from tests.support.deployment import Deployment, problem
from tests.support.ports import ReservedPort
from tests.support.relay import CUT_AFTER, Relay
from tests.support.tool import DROP, Say
from tests.support.waiting import until

PAGE = (ROOT / "docs/stripe.md").read_text()
SECRET = {"STRIPE_KEY": "sk_test_only_the_gateway_has_this"}

stripe.enable_telemetry = False


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


TOOL, OPERATIONS = blocks("toml")
GRANT_EVERYTHING, GRANT_WITH_A_LIMIT = blocks("sh")
CONNECT, BILL_WITH_KEYS, BILL_WITHOUT_KEYS = blocks("python")

FAULTY_TOOLS = """
[tools.gone]
url = "http://127.0.0.1:{closed_port}"
profile = "stripe"

[tools.scripted]
url = "{url}"
profile = "stripe"
recovery = "none"

[tools.resending]
url = "{url}"
profile = "stripe"
backoff_seconds = 0.05
settle_seconds = 0
"""


class Books:
    """localstripe's own records, read without the gateway."""

    def __init__(self, url):
        self.url = url
        self.api = stripe.StripeClient("sk_test_books", base_addresses={"api": url}).v1

    def is_up(self):
        with suppress(stripe.APIConnectionError):
            return self.api.customers.list() is not None

    def configuration(self, text):
        return text.replace("https://api.stripe.com", self.url)

    def order(self, card_number="4242424242424242"):
        """The arguments of the page's `bill`."""
        name = uuid.uuid4().hex
        card = {"number": card_number, "exp_month": "12", "exp_year": "2099", "cvc": "123"}
        token = self.api.tokens.create({"card": card})
        return {"order": name, "email": f"{name}@example.com", "card": token.id, "amount": 2500}

    def customers(self, order):
        found = self.api.customers.list({"limit": 100}).auto_paging_iter()
        return [customer for customer in found if customer.email == order["email"]]

    def charges(self, order):
        return [
            (charge.id, charge.amount)
            for customer in self.customers(order)
            for charge in self.api.charges.list({"customer": customer.id}).data
        ]


@pytest.fixture(scope="module")
def books():
    with closing(ReservedPort()) as port:
        command = [sys.executable, "-I", ROOT / "tests/support/stripe_server.py", str(port.number)]
        with subprocess.Popen(command) as server:
            try:
                books = Books(f"http://127.0.0.1:{port.number}")
                until(books.is_up)
                yield books
            finally:
                server.kill()


@pytest.fixture(scope="module")
def shop(tmp_path_factory, new_database, books, tool):
    """A gateway with the page's business keys."""
    with closing(ReservedPort()) as closed:
        faulty = FAULTY_TOOLS.format(closed_port=closed.number, url=tool.url)
        tools = books.configuration(TOOL + OPERATIONS) + faulty
        with Deployment(tmp_path_factory.mktemp("shop"), new_database(), tools, SECRET) as shop:
            shop.start()
            yield shop
            shop.check_logs()


@pytest.fixture
def program(monkeypatch):
    """Run the page's code afresh, and return its `bill`."""

    def run(deployment, token, code=BILL_WITHOUT_KEYS):
        monkeypatch.setenv("GATEWAY_TOKEN", token)
        names = {}
        exec(CONNECT.replace("http://127.0.0.1:8470", deployment.replicas[0].url) + code, names)
        return names["bill"]

    return run


def token_from(deployment, commands):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    output = subprocess.check_output(
        ["sh", "-ec", commands + 'echo "$GATEWAY_TOKEN"'],
        cwd=deployment.folder,
        env=deployment.environment | {"PATH": path},
        text=True,
    )
    return output.split()[-1]


def counting_client(shop, caller, tool="stripe"):
    """The SDK with two retries, and the status of each answer that it gets."""
    session, statuses = requests.Session(), []
    session.hooks["response"].append(lambda answer, **_: statuses.append(answer.status_code))
    client = stripe.StripeClient(
        caller.token,
        base_addresses={"api": f"{shop.replicas[0].url}/tools/{tool}"},
        max_network_retries=2,
        http_client=stripe.RequestsClient(session=session),
    )
    return client.v1, statuses


def refusal(kind, call, *arguments, **named):
    with pytest.raises(kind) as raised:
        call(*arguments, **named)
    return raised.value.error.code, raised.value.user_message


def test_without_the_gateway_the_same_key_makes_two_customers(books):
    order = books.order()
    for _ in range(2):
        books.api.customers.create({"email": order["email"]}, {"idempotency_key": "same"})
    assert len(books.customers(order)) == 2


@pytest.mark.parametrize(
    ("tools", "code"),
    [(TOOL, BILL_WITH_KEYS), (TOOL + OPERATIONS, BILL_WITHOUT_KEYS)],
    ids=["idempotency keys", "business keys"],
)
def test_repeats_and_a_restart_leave_one_customer_and_one_charge(
    deploy, books, program, tools, code
):
    deployment = deploy(books.configuration(tools), environment=SECRET)
    token, order = token_from(deployment, GRANT_EVERYTHING), books.order()
    first, second = (program(deployment, token, code)(**order) for _ in range(2))
    deployment.replicas[0].kill()
    deployment.replicas[0].start()
    bill = program(deployment, token, code)
    third = bill(**order)
    assert first.status == "succeeded"
    assert first.to_dict() == second.to_dict() == third.to_dict()

    code, message = refusal(stripe.IdempotencyError, bill, **order | {"amount": 2501})
    assert code == "payload_mismatch"
    assert "body.amount" in message
    [customer] = books.customers(order)
    assert len(customer.sources.data) == 1
    assert books.charges(order) == [(first.id, 2500)]


def test_a_limit_judges_the_amount_in_the_form(shop, books, program):
    bill, order = program(shop, token_from(shop, GRANT_WITH_A_LIMIT)), books.order()
    code, message = refusal(stripe.PermissionError, bill, **order | {"amount": 5001})
    assert code == "denied"
    assert "body.amount" in message
    assert books.charges(order) == []
    charge = bill(**order | {"amount": 5000})
    assert books.charges(order) == [(charge.id, 5000)]


def test_a_bad_token_and_a_revoked_grant_raise_the_fitting_errors(shop, books, program):
    caller, order = shop.caller(), books.order()
    shop.revoke(caller.grant)
    code, message = refusal(stripe.AuthenticationError, program(shop, "sk_test_wrong"), **order)
    assert code == "unauthenticated"
    assert "token" in message
    assert refusal(stripe.PermissionError, program(shop, caller.token), **order) == (
        "denied",
        f"No live grant lets {caller.name} call stripe.create_customer.",
    )
    assert books.customers(order) == []


def test_a_missing_business_key_is_named(shop):
    api, _ = counting_client(shop, shop.caller())
    code, message = refusal(stripe.InvalidRequestError, api.customers.create, {"name": "No email"})
    assert code == "key_missing"
    assert "body.email" in message


def test_a_declined_card_is_replayed_until_it_is_reopened(shop, books, program):
    caller, order = shop.caller(), books.order(card_number="4000000000000341")
    bill = program(shop, caller.token)
    for _ in range(2):
        assert refusal(stripe.CardError, bill, **order)[0] == "card_declined"
    assert len(books.charges(order)) == 1
    [failed] = caller.get("/v1/effects", state="failed")["effects"]
    shop.operator.post(f"/v1/effects/{failed['id']}/reopen")
    refusal(stripe.CardError, bill, **order)
    assert len(books.charges(order)) == 2


@pytest.mark.parametrize("option", ["stripe_account", "stripe_context", "stripe_version"])
def test_a_header_that_changes_the_meaning_is_passed_on_and_bound(shop, ledger, option):
    api, _ = counting_client(shop, shop.caller(), "scripted")
    options = {"idempotency_key": "k", "headers": {"X-Test": ledger.name}}
    for _ in range(2):
        api.customers.create({"name": "A"}, options | {option: "one"})
    _, message = refusal(
        stripe.IdempotencyError, api.customers.create, {"name": "A"}, options | {option: "two"}
    )
    header = option.replace("_", "-")
    assert header in message
    assert [seen.headers[header] for seen in ledger.effects] == ["one"]


def test_the_sdk_retries_only_where_that_can_help(shop, books, ledger):
    api, statuses = counting_client(shop, shop.caller(), "gone")
    assert refusal(stripe.APIError, api.customers.create)[0] == "tool_unreachable"
    assert statuses == [503, 503, 503]

    # Left to itself, the SDK retries a 502 and a 409 too.
    ledger.answers(DROP)
    api, statuses = counting_client(shop, shop.caller(), "scripted")
    options = {"headers": {"X-Test": ledger.name}}
    assert refusal(stripe.APIError, api.customers.create, {}, options)[0] == "outcome_unknown"
    assert (statuses, len(ledger)) == ([502], 1)

    charge = {"amount": 2500, "currency": "eur", "metadata": {"order": "1"}}
    api, statuses = counting_client(shop, shop.caller(approve_over={"body.amount": 100}))
    assert refusal(stripe.APIError, api.charges.create, charge)[0] == "approval_pending"
    assert statuses == [409]

    shop.avoid_the_months_end()
    api, statuses = counting_client(shop, shop.caller(budgets=["calls=1/month"]))
    api.customers.create({"email": f"{uuid.uuid4().hex}@example.com"})
    assert refusal(stripe.RateLimitError, api.charges.create, charge)[0] == "budget_exhausted"
    assert statuses == [200, 429]


def test_reads_are_live_and_leave_no_effect(shop, books):
    caller = shop.caller(action="stripe.get")
    api, _ = counting_client(shop, caller)
    customer = books.api.customers.create({"name": "Before"})
    assert api.customers.retrieve(customer.id).name == "Before"
    books.api.customers.update(customer.id, {"name": "After"})
    assert api.customers.retrieve(customer.id).name == "After"
    assert api.charges.list({"customer": customer.id}).data == []
    with pytest.raises(stripe.InvalidRequestError) as raised:
        api.customers.retrieve("cus_absent")
    assert raised.value.http_status == 404
    assert "effect-problem" not in raised.value.headers
    assert caller.get("/v1/effects")["effects"] == []


def error(status, retry=None, replayed=False, **members):
    headers = {"Stripe-Should-Retry": retry} if retry else {}
    return Say(status, {"error": members}, headers | {"Idempotent-Replayed": str(replayed).lower()})


def effects_of(caller):
    found = caller.get("/v1/effects")["effects"][::-1]
    assert not any(each["recovering"] for each in found)
    return [each["state"] for each in found]


@pytest.fixture
def scripted(shop, ledger):
    """A caller, its SDK, and the options that name this test's ledger."""
    caller = shop.caller()
    return (
        caller,
        counting_client(shop, caller, "resending")[0],
        {"headers": {"X-Test": ledger.name}},
    )


@pytest.mark.parametrize(
    ("answers", "raises", "state"),
    [
        ([error(424, "true"), Say(200)], None, "succeeded"),
        ([error(424)], stripe.APIError, "failed"),
        ([error(500, "false")], stripe.APIError, "in_doubt"),
        ([error(500), error(500, replayed=True)], stripe.APIError, "in_doubt"),
        ([DROP, error(400, "false")], stripe.APIError, "in_doubt"),
        ([DROP, error(402, "false"), error(402, "false", True)], stripe.CardError, "failed"),
        ([DROP, error(429, "false"), Say(200)], None, "succeeded"),
        ([error(429, "true")] * 3, stripe.RateLimitError, "released"),
        ([error(400, code="rate_limit")], stripe.RateLimitError, "released"),
        ([Say(429, b"<html>")], stripe.APIError, "released"),
        ([Say(400, b"<html>")], stripe.APIError, "failed"),
        (
            [Say(200, {"id": "r", "object": "reporting.report_run", "error": "x"})],
            None,
            "succeeded",
        ),
    ],
)
def test_stripes_word_on_retrying_is_obeyed(scripted, ledger, answers, raises, state):
    caller, api, options = scripted
    ledger.answers(*answers)
    with pytest.raises(raises) if raises else nullcontext():
        api.charges.create({"amount": 1}, options)
    assert (effects_of(caller), len(ledger)) == ([state], len(answers))
    assert len({seen.headers["idempotency-key"] for seen in ledger.effects}) == 1


def test_the_plain_sdk_cancels_a_subscription_under_the_same_grant(shop, books):
    product = books.api.products.create({"name": "P", "type": "service"})
    plan = {"product": product.id, "amount": 0, "currency": "eur", "interval": "month"}
    items = [{"plan": books.api.plans.create(plan).id}]
    customer = books.api.customers.create({"source": books.order()["card"]})
    subscription = books.api.subscriptions.create({"customer": customer.id, "items": items})

    api, _ = counting_client(shop, shop.caller(action="stripe.post"))
    assert refusal(stripe.PermissionError, api.subscriptions.cancel, subscription.id)[0] == "denied"
    api, _ = counting_client(shop, caller := shop.caller(action="stripe.delete"))
    for _ in range(2):
        assert api.subscriptions.cancel(subscription.id).status == "canceled"
    assert books.api.subscriptions.retrieve(subscription.id).status == "canceled"
    assert effects_of(caller) == ["succeeded"]


@pytest.mark.parametrize("key", [{}, {"idempotency_key": "k"}], ids=["no key", "a key"])
def test_a_v1_delete_whose_answer_is_lost_is_not_sent_again(shop, scripted, ledger, key):
    caller, api, options = scripted
    ledger.answers(DROP, Say(200))
    for _ in range(2):
        code, _ = refusal(stripe.APIError, api.subscriptions.cancel, "sub_1", {}, options | key)
        assert code == "outcome_unknown"
    assert (effects_of(caller), len(ledger)) == (["in_doubt"], 1)
    [effect] = caller.get("/v1/effects")["effects"]
    shop.cli(
        "effects", "resolve", effect["id"], "--as", "not-executed", "--reason", "no", "--force"
    )
    api.subscriptions.cancel("sub_1", {}, options | key)
    assert (effects_of(caller), len(ledger)) == (["succeeded"], 2)


def test_a_v2_delete_is_sent_again_under_its_key(shop, ledger):
    ledger.answers(DROP, Say(200))
    address = {"api": f"{shop.replicas[0].url}/tools/resending"}
    api = stripe.StripeClient(shop.caller().token, base_addresses=address).v2
    api.core.event_destinations.delete("ed_1", {}, {"headers": {"X-Test": ledger.name}})
    first, second = (seen.headers["idempotency-key"] for seen in ledger.effects)
    assert first == second


@pytest.mark.parametrize("service", ["customers", "coupons"])
def test_the_sdks_own_retry_of_a_delete_gets_the_first_answer(shop, books, service):
    caller, name = shop.caller(), uuid.uuid4().hex
    made = getattr(books.api, service).create(coupon(name) if service == "coupons" else {})
    with Relay(shop.replicas[0].port) as relay:
        trap = relay.trap(b"DELETE ", then=CUT_AFTER)
        address = {"api": f"http://127.0.0.1:{relay.port}/tools/stripe"}
        api = stripe.StripeClient(caller.token, base_addresses=address, max_network_retries=1).v1
        # Sent again, it would get a 404.
        deleted = getattr(api, service).delete(made.id)
    assert trap.sprung and deleted.last_response.headers["idempotent-replayed"] == "true"
    assert effects_of(caller) == ["succeeded"]


def coupon(name):
    return {"id": name, "percent_off": 5, "duration": "once"}


def test_a_coupon_that_is_made_again_is_deleted_again(shop, books):
    caller, name = shop.caller(), uuid.uuid4().hex
    api, _ = counting_client(shop, caller)
    refusal(stripe.InvalidRequestError, api.coupons.delete, name)
    for maker in (api, books.api, api):  # the gateway need not have seen it made
        maker.coupons.create(coupon(name))
        with ThreadPoolExecutor(3) as threads:
            assert all(each.deleted for each in threads.map(api.coupons.delete, [name] * 3))
        refusal(stripe.InvalidRequestError, books.api.coupons.retrieve, name)
    assert effects_of(caller) == ["failed"] + ["succeeded"] * 5


def test_a_discount_that_is_added_again_is_deleted_again(shop, scripted, ledger):
    caller, api, options = scripted
    options["stripe_account"] = "acct_1"
    customer = {"id": "cus_1", "object": "customer", "discount": None}

    def delete(deletes, read=None):
        ledger.answers_reads(read or Say(200, customer))
        api.customers.delete_discount("cus_1", {}, options)
        assert len(ledger) == deletes

    delete(1)
    assert ledger.reads == []
    delete(1)
    delete(2, Say(200, customer | {"discount": {"id": "di_2"}}))
    delete(2)
    asked = {(seen.target, seen.headers["stripe-account"]) for seen in ledger.reads}
    assert asked == {("/v1/customers/cus_1", "acct_1")}

    options["max_network_retries"] = 0
    for unclear in (Say(500), Say(200, b"<html>"), DROP):
        code, message = refusal(stripe.APIError, delete, 2, unclear)
        assert code == "unavailable" and "Idempotency-Key" in message
    options["stripe_account"] = "acct_2"
    delete(3)

    shop.revoke(caller.grant)
    reads = len(ledger.reads)
    assert refusal(stripe.PermissionError, delete, 3)[0] == "denied"
    assert (len(ledger), len(ledger.reads)) == (3, reads)


def test_a_deletes_own_key_stays_spent_and_other_calls_still_need_one(shop, scripted, ledger):
    caller, api, options = scripted
    ledger.answers_reads(Say(200, {"id": "c", "object": "coupon"}))
    for key in ("one", "one", "two"):
        api.coupons.delete("c", {}, options | {"idempotency_key": key})
    assert (len(ledger), ledger.reads) == (2, [])
    for method, path in (("POST", "v1/coupons"), ("DELETE", "v2/core/event_destinations/e")):
        assert problem(caller.call(f"resending/{path}", None, method=method)) == (
            400,
            "key_missing",
        )


def test_a_recall_refunds_a_charge_once_and_deletes_its_customer(shop, books):
    agent, order = shop.caller(action="stripe.*"), books.order()
    address = {"api": f"{shop.replicas[0].url}/tools/stripe"}
    exec(
        BILL_WITHOUT_KEYS,
        names := {"client": stripe.StripeClient(agent.token, base_addresses=address)},
    )
    charge = names["bill"](**order)

    shop.grant(agent, "stripe.create_charge.undo", max={"body.amount": 2499})
    own = agent.request("POST", f"/v1/effects/{charge.last_response.headers['effect-id']}/undo")
    assert problem(own) == (403, "denied") and "2499" in own.text
    for _ in range(2):
        assert "2 of 3 undone" in shop.cli("recall", "--caller", agent.name, "--yes").stdout
    assert [each.amount for each in books.api.refunds.list({"charge": charge.id})] == [2500]
    assert books.customers(order) == []
