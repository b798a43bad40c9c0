"""The log, on standard error: lines of text or of JSON, with the ids of what was being done."""

import json
import logging
from datetime import UTC, datetime
from typing import Any

from gateway.config.telemetry import Telemetry
from gateway.telemetry.activity import CALL_LOG, current


def configure(settings: Telemetry) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if settings.log_format == "json" else _Text())
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    # Libraries say less than we do, since their debugging lines can quote a request.
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("gateway").setLevel(level)
    CALL_LOG.setLevel(logging.INFO if settings.log_calls else logging.WARNING)


def _facts(record: logging.LogRecord) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if activity := current.get():
        facts |= activity.names() | {"trace_id": activity.trace_id}
        if activity.span is not None:
            facts["span_id"] = f"{activity.span.get_span_context().span_id:016x}"
    facts |= getattr(record, "facts", {})
    return {name: value for name, value in facts.items() if value is not None}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        facts = "".join(f" {name}={value}" for name, value in _facts(record).items())
        line = f"{self.formatTime(record)} {record.levelname} {record.message}{facts}"
        # A message that quotes a tool or a database must not pass for a second line.
        return line if line.isprintable() else ascii(line)[1:-1]


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            **_facts(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)
