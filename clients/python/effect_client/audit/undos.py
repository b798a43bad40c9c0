"""The invariants of undo and recall, checked from receipts alone."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from sys import intern
from typing import Any, NamedTuple

Receipt = Mapping[str, Any]

_RUN_TOOL = "_run"
_UNFINISHED = ("running", "in_doubt", "released", "pending")


class _Effect(NamedTuple):
    caller: str
    state: str
    created_at: float
    sent_at: float | None = None
    grants: tuple[str, ...] = ()  # of the attempts that may have landed
    run: str | None = None
    in_doubt: bool = False
    is_recalled: bool = False  # a recall of its source must list it
    undoes: str | None = None


class Undos:
    """Give it a log's receipts in order. It keeps about 300 bytes for each effect."""

    def __init__(self) -> None:
        self.whole_lists: dict[str, int] = {}  # by recall, how many effects it listed
        self._effects: dict[str, _Effect] = {}
        self._undone: dict[str, str] = {}  # by effect, the undo that has or may have succeeded
        self._ended_runs: set[str] = set()
        self._revoked: set[str] = set()
        self._listed: dict[str, set[str]] = {}
        self._expected: dict[str, tuple[Receipt, list[str]]] = {}

    @property
    def undone(self) -> int:
        return sum(self._effects[each].state == "succeeded" for each in self._undone.values())

    def is_undone(self, effect_id: str) -> bool:
        undo = self._effects.get(self._undone.get(effect_id, ""))
        return undo is not None and undo.state == "succeeded"

    def broken_by(self, receipt: Receipt) -> list[str]:
        if "revision" in receipt:
            return list(self._change(receipt))
        match receipt["type"]:
            case "caller_revoked":
                self._revoked.add(f"caller {receipt['caller']}")
            case "grant_revoked":
                self._revoked.add(f"grant {receipt['grant_id']}")
            case "recall_started" if receipt["of"] != "effect":
                return list(self._started(receipt))
            case "recall_listed":
                return list(self._list(receipt))
        return []

    def _change(self, receipt: Receipt) -> Iterator[str]:
        effect_id, kind = receipt["effect_id"], receipt["type"]
        before = self._effects.get(effect_id)
        after = self._effects[effect_id] = _after(before, receipt)
        if kind == "undo_requested":
            self._ended_runs.add(effect_id)
        elif kind in ("admitted", "reopened") and effect_id in self._ended_runs:
            yield f"The run {effect_id} goes on after its undoing began."
        if before is not None and before.state == "succeeded" and after.state != "succeeded":
            self._undone.pop(effect_id, None)
        if (first := after.undoes) is None:
            return
        if after.state in ("released", "failed", "cancelled"):
            if self._undone.get(first) == effect_id:
                del self._undone[first]
        elif kind == "admitted" or (after.state == "succeeded" and kind != "erased"):
            other = self._undone.setdefault(first, effect_id)
            known = self._effects.get(first)
            if kind == "admitted" and other != effect_id:
                yield f"Effect {first} is undone twice, by {other} and by {effect_id}."
            elif (
                kind == "admitted"
                and not after.in_doubt
                and (not known or known.state != "succeeded")
            ):
                yield f"Effect {effect_id} undoes {first}, which has not succeeded."

    def _started(self, started: Receipt) -> Iterator[str]:
        recall, of, name = started["recall"], started["of"], started["name"]
        run = self._effects.get(name) if of == "run" else None
        if f"{of} {name}" not in self._revoked and (run is None or run.state in _UNFINISHED):
            yield f"The recall {recall} begins before its {of} {name} is stopped."
        meant = [each for each, effect in self._effects.items() if _is_meant(effect, started)]
        self._expected[recall] = started, meant

    def _list(self, receipt: Receipt) -> Iterator[str]:
        recall = receipt["recall"]
        listed = self._listed.setdefault(recall, set())
        listed.update(receipt.get("effects", ()))
        if not receipt.get("whole"):
            return
        if recall not in self._expected:
            yield f"The recall {recall} has a list, and has not begun."
            return
        started, meant = self._expected[recall]
        missing = [e for e in meant if e not in listed and _is_meant(self._effects[e], started)]
        for effect_id in missing:
            yield f"The recall {recall} leaves effect {effect_id} out."
        if not missing:
            self.whole_lists[recall] = len(listed)


def _after(before: _Effect | None, receipt: Receipt) -> _Effect:
    kind, state = receipt["type"], intern(receipt["state"])
    caller = intern(receipt.get("caller", ""))
    effect = before or _Effect(caller, state, _seconds(receipt["time"]))
    in_doubt = state == "in_doubt" or (state == "running" and effect.in_doubt)
    effect = effect._replace(caller=caller or effect.caller, state=state, in_doubt=in_doubt)
    if kind in ("admitted", "pending"):
        run = receipt.get("run")
        effect = effect._replace(run=run and intern(run), undoes=receipt.get("undoes"))
    if kind == "pending":
        is_recalled = effect.is_recalled and effect.undoes is None
        return effect._replace(sent_at=None, is_recalled=is_recalled)
    if kind == "admitted":
        if not in_doubt:
            effect = effect._replace(sent_at=_seconds(receipt["time"]), grants=())
        is_plain = not ("read" in receipt or effect.undoes or receipt.get("tool") == _RUN_TOOL)
        grants = {*effect.grants, intern(receipt.get("grant_id", ""))}
        return effect._replace(grants=tuple(grants), is_recalled=is_plain)
    if kind == "corrected" and not receipt.get("attempt") and effect.undoes is None:
        return effect._replace(is_recalled=state == "succeeded")
    return effect


def _is_meant(effect: _Effect, started: Receipt) -> bool:
    name, since = started["name"], started.get("since")
    if not effect.is_recalled or effect.caller != started["caller"]:
        return False
    is_of = {"caller": True, "grant": name in effect.grants, "run": name == effect.run}
    sent_at = effect.sent_at or effect.created_at
    return is_of[started["of"]] and (since is None or sent_at >= _seconds(since))


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()
