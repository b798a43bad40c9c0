"""A fault that lasts is logged again only now and then."""

import time

_QUIET_SECONDS = 300
_MAX_REMEMBERED = 1000

_logged_at: dict[object, float] = {}  # oldest first


def is_news(*fault: object) -> bool:
    """Whether to log it. No more than a thousand faults are news in five minutes."""
    now = time.monotonic()
    while _logged_at and _logged_at[oldest := next(iter(_logged_at))] < now - _QUIET_SECONDS:
        del _logged_at[oldest]
    if fault in _logged_at or len(_logged_at) >= _MAX_REMEMBERED:
        return False
    _logged_at[fault] = now
    return True
