"""What observe mode has on record of a call."""

from enum import StrEnum


class Would(StrEnum):
    """What enforcing would have done. Any other word is the code of the problem for its caller."""

    SEND = "send"
    REPLAY = "replay"
