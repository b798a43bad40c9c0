"""Outside programs. A test skips where one is missing, except in CI, where it fails."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

POSTGRESQL_15 = Path("/usr/lib/postgresql/15/bin")
# An environment in which no framework reports to its makers.
SILENT = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "TEMPORAL_VERSION_CHECK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
}


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    return found or missing(f"the program {name}")


def framework(module):
    if find_spec(module) is None:
        missing(f"{module}, which `make frameworks` installs")


def postgresql_15():
    return POSTGRESQL_15 if (POSTGRESQL_15 / "postgres").exists() else missing("PostgreSQL 15")


def libfaketime():
    found = Path("/usr/lib").glob("*/faketime/libfaketime.so.1")
    return next(found, None) or missing("libfaketime")


def vectors(name):
    folder = os.environ.get("TEST_VECTORS_DIR")
    return Path(folder, name) if folder else missing("public test vectors in TEST_VECTORS_DIR")
