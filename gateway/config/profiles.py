"""What `profile = "..."` sets for a well-known API."""

from typing import NamedTuple


class Profile(NamedTuple):
    defaults: dict[str, object]  # unless the tool sets them itself
    bind_headers: tuple[str, ...] = ()  # they change what a request means, so are always bound
    ignore: tuple[str, ...] = ()


# The timeout is that of their SDKs. Each attempt is paid for, so there are few.
_MODEL = {"recovery": "repeat", "timeout_seconds": 600, "max_attempts": 3}

_PROFILES = {
    "stripe": Profile(
        {
            "recovery": "resend",
            "dedup_window_seconds": 24 * 3600,
            "replay_header": "Idempotent-Replayed",
        },
        ("stripe-account", "stripe-context", "stripe-version"),
    ),
    "openai": Profile(
        _MODEL,
        ("openai-beta", "openai-organization", "openai-project"),
        # The Agents SDK makes this up anew in each process, and it changes no answer.
        ignore=("body.prompt_cache_key",),
    ),
    "anthropic": Profile(_MODEL, ("anthropic-beta", "anthropic-version")),
}


def named(name: object) -> Profile:
    return _PROFILES.get(str(name), Profile({}))
