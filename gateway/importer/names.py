"""An operation's name. It depends on no order, so each import of a description gives the same."""

import hashlib
import re

from gateway.importer.description import Write
from gateway.importer.words import words
from gateway.model.request.paths import METHODS

_MAX_LENGTH = 64


def mark(write: Write) -> str:
    """Short, and the same whatever the description calls the write and its parameters."""
    route = re.sub(r"\{[^{}=]*\}", "{}", str(write))
    return hashlib.sha256(route.encode(errors="replace")).hexdigest()[:8]


def name(write: Write) -> str:
    chosen = "_".join(words(write.operation_id))
    if not chosen or chosen.upper() in METHODS:
        chosen = "_".join([write.method.lower(), *(words(write.path) or ["root"])])
    return chosen if len(chosen) <= _MAX_LENGTH else marked(chosen, write)


def marked(name: str, write: Write) -> str:
    """For a name that is too long, or that another operation has too."""
    end = f"_{mark(write)}"
    return name[: _MAX_LENGTH - len(end)].rstrip("_") + end
