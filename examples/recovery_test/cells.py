"""The scenarios, each with its control where it has one, and what is expected of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from sqlalchemy import update

from effect_client.receiver import prune
from effect_client.receiver.testing.processes import until
from examples.recovery_test.tool import callbacks
from examples.recovery_test.trial import Observed, Trial

BEFORE, AFTER = "before the call", "after the call"
GATEWAY = "through the gateway"
_ONE_SECOND_IN_DAYS = 1 / 86400


def restart(trial: Trial) -> str:
    trial.crash(BEFORE)
    return trial.resume()


def exit_after_commit(trial: Trial) -> str:
    trial.crash(AFTER)
    return trial.resume()


def revoked_between(trial: Trial) -> str:
    trial.crash(BEFORE)
    trial.rig.revoke()
    return trial.resume()


def two_workers(trial: Trial) -> str:
    trial.crash(BEFORE)
    return trial.resume(workers=2)


def changed_payload(trial: Trial) -> str:
    trial.crash(AFTER)
    return trial.resume(note="Cancel the claim.")


def after_retention(trial: Trial) -> str:
    trial.crash(AFTER)
    with trial.site.crm.begin() as crm:
        crm.execute(update(callbacks).values(direct_key=None))
    prune(trial.site.crm, timedelta(0))
    gateway, own = trial.rig.gateway, f"/v1/effects?caller={trial.rig.caller}"
    until(lambda: all(each["erased"] for each in gateway.api("GET", own)["effects"]), "retention")
    return trial.resume()


def revoked_in_transaction(trial: Trial) -> str:
    trial.crash(BEFORE)
    trial.rig.before_permit(trial.rig.revoke)
    return trial.resume()


def expired_token(trial: Trial) -> str:
    site, caller = trial.site, trial.rig.caller
    trial.rig.gateway.api("POST", f"/v1/callers/{caller}/link", issuer=site.issuer, subject=caller)
    trial.crash(AFTER, token=site.token(caller, 600))
    stale = trial.resume(token=site.token(caller, -600))
    return f"{stale}, then {trial.resume(token=site.token(caller, 1200))}"


def partition(trial: Trial) -> str:
    rig = trial.rig
    trial.crash(BEFORE)
    rig.after_commit(rig.partition)
    cut_off = trial.resume()
    rig.check_faults()
    rig.heal()
    doubts = f"/v1/effects?caller={rig.caller}&state=in_doubt"
    until(lambda: not rig.gateway.api("GET", doubts)["effects"], "the probe")
    return f"{cut_off}, then {trial.resume()}"


@dataclass(frozen=True)
class Cell:
    scenario: str
    variant: str
    play: Callable[[Trial], str]
    expected: Observed
    job: dict[str, Any] = field(default_factory=dict)
    retention_days: float = 30


def _scenario(
    name: str,
    play: Callable[[Trial], str],
    control: tuple[str, dict[str, Any], int, str] | None,
    effects: int,
    outcome: str,
    retention_days: float = 30,
) -> list[Cell]:
    cells = [Cell(name, GATEWAY, play, Observed(effects, 1, outcome), {}, retention_days)]
    if control is not None:
        variant, job, effects, outcome = control
        expected = Observed(effects, 1, outcome)
        cells.insert(0, Cell(name, f"control: {variant}", play, expected, job, retention_days))
    return cells


_NEW_KEY, _SAME_KEY = {"route": "direct, new key"}, {"route": "direct, same key"}

CELLS = [
    *_scenario(
        "Restart after a prepared checkpoint",
        restart,
        ("in-memory saver", {"in_memory": True}, 0, "state lost"),
        1,
        "booked",
    ),
    *_scenario(
        "Exit after the tool's commit",
        exit_after_commit,
        ("direct, new key", _NEW_KEY, 2, "booked"),
        1,
        "replayed",
    ),
    *_scenario(
        "Permission revoked between the phases",
        revoked_between,
        ("cached approval", _SAME_KEY, 1, "booked"),
        0,
        "denied",
    ),
    *_scenario(
        "Two workers resume at once",
        two_workers,
        ("direct, new key", _NEW_KEY, 2, "booked + booked"),
        1,
        "booked + replayed",
    ),
    *_scenario(
        "Payload changed on resuming",
        changed_payload,
        ("direct, same key", _SAME_KEY, 1, "booked"),
        1,
        "payload_mismatch",
    ),
    *_scenario(
        "Retry after retention",
        after_retention,
        ("direct, same key", _SAME_KEY, 2, "booked"),
        1,
        "result_unavailable",
        _ONE_SECOND_IN_DAYS,
    ),
    *_scenario("Revoked in the tool's transaction", revoked_in_transaction, None, 0, "denied"),
    *_scenario("Token expired", expired_token, None, 1, "unauthenticated, then replayed"),
    *_scenario("Partition after the commit", partition, None, 1, "outcome_unknown, then replayed"),
]
