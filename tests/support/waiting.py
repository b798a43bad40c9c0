"""Waiting on a condition. The limit is generous, and is reached only when a test fails."""

import time


def until(condition, seconds=45):
    """Return the condition's first true value."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.02)
    return value
