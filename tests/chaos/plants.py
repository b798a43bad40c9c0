"""Faults planted in a copy of the source, to show that the harness catches them."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from tests import ROOT

_TREES = ("gateway", "migrations", "policies", "clients/python/effect_client")


@dataclass(frozen=True)
class Edit:
    file: str
    sound: str
    broken: str


@dataclass(frozen=True)
class Plant:
    edits: tuple[Edit, ...]
    exposed_by: str  # a kind of fault
    breaks: str  # a rule of the checker


_UNGUARDED_WRITE = Edit(
    "gateway/store/effects.py",
    "WHERE e.id = excluded.id AND e.revision = excluded.revision - 1",
    "",
)
_NO_LAST_CHECK = Edit("gateway/tools/http_client.py", "if not sending.may_send():", "if False:")
# The deadline is a second fence: it stops a stale send even where the lease is not checked.
_FRESH_DEADLINE = Edit(
    "gateway/engine/dispatch.py",
    "began + claimed.terms.timeout_seconds",
    "time.monotonic() + claimed.terms.timeout_seconds",
)
_RELEASE_ON_TIMEOUT = Edit(
    "gateway/tools/faults.py",
    "Outcome(State.IN_DOUBT, Grounds.TIMEOUT,",
    "Outcome(State.RELEASED, Grounds.TIMEOUT,",
)
_NO_SHARED_LOCK = Edit(
    "gateway/store/postgres/database.py",
    "pg_catalog.pg_advisory_xact_lock_shared({AUTHORITY_LOCK})",
    "1",
)
_STATUS_ALONE = Edit(
    "gateway/model/answers/classifier.py",
    "if member := bodies.failing_member(answer):",
    "if member := None:",
)
_FREE_WHILE_RUNNING = Edit(
    "gateway/engine/admission/matching.py",
    "if holder.state not in RESOLVED or",
    "if holder.state is State.RUNNING:\n        return not _asks_for(call, holder)\n"
    "    if holder.state not in RESOLVED or",
)
_NEVER_SUPERSEDED = Edit(
    "gateway/engine/admission/key_lookups.py", "if not rules.superseded_by:", "if True:"
)
_OLD_SETTINGS = Edit(
    "gateway/replica/process.py",
    "Replica(config, self._lasting, parts, earlier)",
    "Replica(earlier.config if earlier else config, self._lasting, parts, earlier)",
)
_USER_NOT_CHECKED = Edit(
    "gateway/authority/policy/evaluator.py",
    "if identity.user_id is not None and snapshot.users[identity.user_id]:",
    "if False:",
)
_ONE_KEY_FOR_ALL_USERS = Edit(
    "gateway/model/users.py",
    'return f"{caller}/{user_id}" if user_id else caller',
    "return caller",
)
_ONE_APPROVAL_IS_ALL = Edit(
    "gateway/model/reviews.py",
    "each.count - sum(counts(a, each) for a in given)",
    "each.count - 2 * sum(counts(a, each) for a in given)",
)
_UNDO_KEY_FOR_EACH_RECALL = Edit(
    "gateway/engine/undo/undoing.py",
    "digest = _key(first, turn)",
    "digest = hashlib.sha256(_key(first, turn) + recall.id.encode()).digest()",
)
_SHOWN_UNDONE_AT_ONCE = Edit(
    "gateway/store/effects.py", "u.state = 'succeeded' AND coalesce(", "true AND coalesce("
)
_UNDONE_KEY_REPLAYS = Edit(
    "gateway/engine/admission/batch.py", " or self._if_undone(member.case)", ""
)

PLANTS = {
    "no-write-fence": Plant((_UNGUARDED_WRITE,), "delay_claim", "duplicates"),
    "no-send-fence": Plant((_NO_LAST_CHECK, _FRESH_DEADLINE), "freeze_before_send", "duplicates"),
    "release-on-timeout": Plant((_RELEASE_ON_TIMEOUT,), "time_out_tool", "duplicates"),
    "no-authority-lock": Plant((_NO_SHARED_LOCK,), "revoke", "admitted after a revocation"),
    "status-alone": Plant(
        (_STATUS_ALONE,), "fail_under_2xx", "signed as succeeded, but never done"
    ),
    "free-while-running": Plant((_FREE_WHILE_RUNNING,), "contest_key", "duplicates"),
    "never-superseded": Plant((_NEVER_SUPERSEDED,), "contest_key", "acknowledged effects lost"),
    "old-settings": Plant((_OLD_SETTINGS,), "reload", "old settings after a reload"),
    "user-not-checked": Plant((_USER_NOT_CHECKED,), "revoke_user", "admitted after a revocation"),
    "users-share-keys": Plant((_ONE_KEY_FOR_ALL_USERS,), "share_key", "acknowledged effects lost"),
    "one-approval": Plant((_ONE_APPROVAL_IS_ALL,), "approve_alone", "landed without approval"),
    "undo-key-per-asker": Plant((_UNDO_KEY_FOR_EACH_RECALL,), "repeat_undo", "duplicates"),
    "undone-too-soon": Plant(
        (_SHOWN_UNDONE_AT_ONCE,), "repeat_undo", "called undone, but not undone"
    ),
    "undone-key-replays": Plant(
        (_UNDONE_KEY_REPLAYS,), "repeat_undo", "undone, but treated as standing"
    ),
}


def copy_source(target):
    """Replicas always run from a copy, so that an edit to the checkout cannot reach a run."""
    for tree in _TREES:
        shutil.copytree(ROOT / tree, target / Path(tree).name)


def apply(plant, source):
    for edit in plant.edits:
        path = source / edit.file
        text = path.read_text()
        if text.count(edit.sound) != 1:
            raise LookupError(
                f"{edit.file} has {text.count(edit.sound)} places that read {edit.sound!r}, not "
                "one. The code has moved: aim the plant in tests/chaos/plants.py at it again."
            )
        path.write_text(text.replace(edit.sound, edit.broken))
