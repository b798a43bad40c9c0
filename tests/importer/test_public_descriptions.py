"""Twilio's, Stripe's and Slack's own descriptions."""

import gzip
import json
import os
import re
import tomllib
from pathlib import Path

import pytest
import yaml

from gateway.config import profiles
from gateway.config.load import load
from gateway.model.problems import Problem
from tests.importer.support import understood
from tests.support.programs import missing

SUGGESTED = ("key", "window_seconds", "subject", "superseded_by", "key_field", "recovery", "probe")
UNDOS = {
    "twilio.json.gz": {
        "create_queue": "/{path.AccountSid}/Queues/{answer.sid}.json",
        "create_message": None,  # its DELETE only removes the record
        "create_call": None,
    },
    "stripe.yaml.gz": {"post_customers": "DELETE /v1/customers/{answer.id}", "post_charges": None},
}
SLACK = tomllib.loads(Path(profiles.__file__).with_name("slack.toml").read_text())


@pytest.mark.parametrize(
    ("name", "url", "count"),
    [
        ("twilio.json.gz", "https://api.twilio.com", 94),
        ("stripe.yaml.gz", "https://api.stripe.com", 244),
        ("slack.json.gz", "https://slack.com/api", 112),
    ],
)
def test_each_write_reaches_its_own_operation(folder, name, url, count):
    place = os.environ.get("TEST_OPENAPI_DIR") or missing("descriptions in TEST_OPENAPI_DIR")
    packed = Path(place, name).read_bytes()
    assert {each.verdict for each in folder.take(packed).values()} == {"new"}
    config = load(folder.file)
    assert (config.tools["api"].url, config.tools["api"].unmatched) == (url, "deny")

    # Read apart from the importer, so that a write that it overlooks is missed here.
    data = gzip.decompress(packed)
    paths = (json.loads(data) if ".json" in name else yaml.load(data, yaml.CBaseLoader))["paths"]
    reached = set()
    for path, item in paths.items():
        for method in item.keys() & {"post", "put", "patch", "delete"}:
            call = understood(config, f"{method.upper()} {re.sub('{(.*?)}', r'id_7', path)}")
            assert call.operation is not None, path
            assert call.terms.match == f"{method.upper()} {path}"
            letters = item[method]["operationId"].replace("_", "").lower()
            assert letters.startswith(call.operation.replace("_", "")[:40])
            assert call.intent is not None
            reached.add(call.operation)
    # Slack's profile lists the methods that only read.
    reads = (
        {*SLACK["calls"]["reads"]["path"]} - {"/migration.exchange"} if "slack" in name else paths
    )
    for path, item in paths.items():
        line = f"GET {re.sub('{(.*?)}', 'id_7', path)}"
        if "get" in item:
            call = understood(config, line)
            assert call.is_read == (path in reads), path
            reached |= {call.operation} - {None}
        elif "slack" in name:
            with pytest.raises(Problem, match="could take this read for the write"):
                understood(config, line)
    assert len(reached) == len(config.tools["api"].operations) == count
    assert understood(config, "POST /not/described").unmatched.is_refused

    folder.turn_on(*SUGGESTED, "undo")
    operations = folder.tool.operations
    for create, end in UNDOS.get(name, {}).items():
        undo = operations[create].undo
        assert undo.request.endswith(end) if end else undo is None
    for undo in filter(None, (each.undo for each in operations.values())):
        assert understood(config, " ".join(undo.method_and_path)).operation.startswith("delete_")
    keys = {each.key for each in operations.values()}
    assert keys == {(), ("arguments",)}
