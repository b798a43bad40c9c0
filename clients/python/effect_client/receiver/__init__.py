"""For tool authors: commit each effect exactly once, and only while the caller may.

Needs the extra `receiver`. `effect_client.receiver.fastapi` has the FastAPI dependency.
"""

from effect_client.receiver.core import Effect, Receiver
from effect_client.receiver.messages import Answer, Answered, Misuse, Request
from effect_client.receiver.rows import define_table, prune, table

__all__ = [
    "Answer",
    "Answered",
    "Effect",
    "Misuse",
    "Receiver",
    "Request",
    "define_table",
    "prune",
    "table",
]
