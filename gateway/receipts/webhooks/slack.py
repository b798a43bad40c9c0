"""A summary as a message for Slack's incoming webhooks, in Block Kit. No I/O.

Other people's text stands only in `plain_text` objects, where Slack makes no links, mentions or
formatting. Each value has an object to itself, so none can pass for another row.
"""

import html
import re
from datetime import UTC
from itertools import islice
from typing import Any

import msgspec

from gateway.masking.untrusted_text import Kind, Piece
from gateway.receipts.webhooks.summary import Summary

# Slack takes one message a second, and may drop those of a longer burst without saying so.
INTERVAL_SECONDS = 1.0

# Slack allows a header 150 characters, a field 2,000 and a section 3,000, with ten fields at most.
# Ours are lower, so that a message can be read at a glance.
_TITLE_LENGTH, _LABEL_LENGTH, _VALUE_LENGTH, _REASON_LENGTH = 150, 80, 250, 1500
_FIELDS_A_SECTION = 10
_CUT = "… (cut)"
_OPEN_ENTITY = re.compile(r"&[a-z]*$")


def message(summary: Summary) -> bytes:
    blocks: list[dict[str, Any]] = [
        {"type": "header", "text": _plain(summary.title, _TITLE_LENGTH)}
    ]
    cells = (
        cell
        for label, value in summary.rows
        for cell in (_plain(label, _LABEL_LENGTH), _plain(_joined(value), _VALUE_LENGTH))
    )
    while some := list(islice(cells, _FIELDS_A_SECTION)):
        blocks.append({"type": "section", "fields": some})
    if summary.reason:
        why = _plain(f"Why: {_joined(summary.reason)}", _REASON_LENGTH)
        blocks.append({"type": "section", "text": why})
    last = f"<{summary.link}|Open in the console>"
    if summary.deadline is not None:
        # Each reader sees it in their own time zone.
        at = summary.deadline.astimezone(UTC)
        local = f"<!date^{int(at.timestamp())}^{{date_short}} {{time}}|{at:%Y-%m-%d %H:%M} UTC>"
        last = f"Decide by {local}. {last}"
    blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": last, "verbatim": True}})
    # Slack shows `text` in a notification, and looks for links in it whatever we ask.
    off = dict.fromkeys(("mrkdwn", "unfurl_links", "unfurl_media"), False)
    return msgspec.json.encode({"text": summary.title, "blocks": blocks, **off})


def _joined(pieces: list[Piece]) -> str:
    return "".join(f"[{text}]" if kind is Kind.MASKED else text for kind, text in pieces)


def _plain(text: str, length: int) -> dict[str, Any]:
    text = html.escape(text.strip()[: length + 1] or "(blank)", quote=False)
    if len(text) > length:
        text = _OPEN_ENTITY.sub("", text[: length - len(_CUT)]) + _CUT
    return {"type": "plain_text", "text": text, "emoji": False}
