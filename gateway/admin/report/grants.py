"""Drafting a file for `apply` from the actions that each caller was seen to use. No I/O."""

from collections.abc import Mapping, Set
from dataclasses import replace
from datetime import datetime

from gateway.admin.apply import state
from gateway.admin.apply.file import as_toml
from gateway.admin.apply.state import State
from gateway.config.settings import Config
from gateway.config.toml_text import comment
from gateway.model import grants
from gateway.model.grant_text import GrantTerms
from gateway.model.grants import Grant

_ABOUT = (
    "All callers and grants as they are now, with one grant for each action that was observed. "
    "Delete the grants that a caller should not have, and add limits. "
    "`effect-gateway apply FILE --prune --plan` shows what would change."
)


def draft(config: Config, now: State, used: Mapping[str, Set[str]]) -> str:
    """It holds every caller, so that `--prune` takes away only what it replaces."""
    entries = state.entries(now)
    for caller, actions in used.items():
        if caller not in entries:
            continue  # revoked since
        own = now.grants[caller]
        tools = {action.partition(".")[0] for action in actions}
        wide = {f"{tool}.*" for tool in tools if _is_all_observed(config, tool)}
        live = [each for each in own if each.live(now.now)]
        replaced = [each for each in live if each.pattern in wide and not each.is_limited]
        # A narrower grant would lift the limits of a wider one, also of one that has ended.
        kept = [each for each in live if each not in replaced] + grants.still_binding(own, now.now)
        added = [
            GrantTerms(action, expires_at=_expiry(replaced, action))
            for action in sorted(actions)
            if not any(each.covers(action) for each in kept)
        ]
        gone = [GrantTerms.of(each) for each in replaced]
        terms = [each for each in entries[caller].grants if each not in gone]
        entries[caller] = replace(entries[caller], grants=(*terms, *added))
    return "\n".join([*comment(_ABOUT), "", as_toml(entries)])


def _is_all_observed(config: Config, name: str) -> bool:
    """Or the wide grant may serve calls that the report has not seen."""
    return name in config.tools and all(each.observed for each in config.tools[name].terms.values())


def _expiry(replaced: list[Grant], action: str) -> datetime | None:
    return next((each.expires_at for each in replaced if each.covers(action)), None)
