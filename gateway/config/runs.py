"""The `[runs]` section."""

from typing import Annotated

from pydantic import Field

from gateway.config.values import Count, Days, Seconds, Section
from gateway.model.effect import FINGERPRINT_VERSION, Binding, Recovery, Terms


class Runs(Section):
    # Longer than a replica's: an agent's process stalls more, and a takeover costs a replay.
    lease_seconds: Annotated[Seconds, Field(ge=0.5, le=3600)] = 15
    max_attempts: Count = 10
    backoff_seconds: Seconds = 1
    retention_days: Days | None = None

    @property
    def terms(self) -> Terms:
        return Terms(
            Binding(FINGERPRINT_VERSION),
            recovery=Recovery.REPEAT,
            timeout_seconds=self.lease_seconds,
            settle_seconds=0,  # a worker that has lost the run is refused, so nothing lands late
            max_attempts=self.max_attempts,
            backoff_seconds=self.backoff_seconds,
        )
