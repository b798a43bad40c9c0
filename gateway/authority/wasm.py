"""The embedded engine: OPA's own Wasm build of a policy, run in this process."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from opapywasm import OpaWasmError, OpaWasmPolicy, PolicyConfig

from gateway.authority.engines import UNDEFINED, Deferred, decision_from
from gateway.bundled import POLICIES
from gateway.model.decisions import Decision, Rule, deny

log = logging.getLogger(__name__)

# A batch is decided on the event loop, since a thread would cost more than the decision.
_QUICK_SECONDS = 0.03
# After a batch has failed, its members are tried one by one for this long.
_SORTING_SECONDS = 0.1
_PAGES_PER_MIB = 16
# Wasm memory never shrinks, so an instance that has held this much input is replaced.
_LARGE_INPUT_BYTES = 1024 * 1024


class WasmPolicy:
    """Compiling takes a quarter of a second, so make one in a thread and outside any lock."""

    def __init__(
        self,
        digest: str,
        wasm: bytes,
        data: bytes | None,
        timeout_seconds: float,
        reads_request: bool = True,
    ) -> None:
        self.digest = digest
        self.reads_request = reads_request
        self._wasm, self._data, self._timeout_seconds = wasm, data, timeout_seconds
        self._quick = self._instantiate(min(_QUICK_SECONDS, timeout_seconds), 256)
        self._patient: OpaWasmPolicy | None = None
        self._thread = ThreadPoolExecutor(1, "policy")

    @classmethod
    def default(cls, timeout_seconds: float) -> Self:
        wasm = (POLICIES / "default.wasm").read_bytes()
        # It judges by `numbers`, so a large body costs it nothing.
        return cls(hashlib.sha256(wasm).hexdigest(), wasm, None, timeout_seconds, False)

    async def decide(self, documents: Sequence[bytes]) -> Sequence[Decision | Deferred]:
        try:
            return _evaluate(self._quick, documents)
        except OpaWasmError:
            if len(documents) == 1:
                return [Deferred.SLOW]
        stop = time.monotonic() + _SORTING_SECONDS
        found: list[Decision | Deferred] = []
        for document in documents:
            found += await self.decide([document]) if time.monotonic() < stop else [Deferred.AGAIN]
        return found

    async def decide_patiently(self, document: bytes) -> Decision:
        loop = asyncio.get_running_loop()
        work = loop.run_in_executor(self._thread, self._evaluate_patiently, document)
        try:
            # The wait for the thread counts too: the authority lock is held meanwhile.
            async with asyncio.timeout(self._timeout_seconds):
                return await work
        except TimeoutError:
            return self._too_slow()

    async def close(self) -> None:
        await asyncio.to_thread(self._thread.shutdown)
        for instance in filter(None, (self._quick, self._patient)):
            instance.close()

    def _evaluate_patiently(self, document: bytes) -> Decision:
        instance = self._patient = self._patient or self._instantiate(self._timeout_seconds, 1024)
        try:
            return _evaluate(instance, [document])[0]
        except OpaWasmError as error:
            if "time limit" in str(error):
                return self._too_slow()
            cause = str(error).strip().splitlines()[-1].strip()[:300]
            log.warning("policy %s failed: %r", self.digest, cause)
            return deny(Rule.POLICY_ERROR, f"The policy failed on this call: {cause}")
        finally:
            if len(document) > _LARGE_INPUT_BYTES:
                self._patient = None
                instance.close()

    def _too_slow(self) -> Decision:
        return deny(
            Rule.POLICY_UNAVAILABLE,
            f"The policy did not decide this call within {self._timeout_seconds:g} seconds, so "
            "it was not let through.",
        )

    def _instantiate(self, timeout_seconds: float, memory_mib: int) -> OpaWasmPolicy:
        memory_bytes = memory_mib * 1024 * 1024
        policy = OpaWasmPolicy.from_wasm_bytes(
            self._wasm,
            PolicyConfig(
                pool_size=1,
                default_entrypoint="gateway/batch/decisions",
                parse_raw_json_input=False,
                max_input_bytes=memory_bytes,
                max_data_bytes=memory_bytes,
                max_memory_pages=memory_mib * _PAGES_PER_MIB,
                eval_timeout_seconds=timeout_seconds,
            ),
        )
        if self._data:
            policy.set_data(self._data)
        return policy


def _evaluate(policy: OpaWasmPolicy, documents: Sequence[bytes]) -> list[Decision]:
    found: Any = policy.evaluate(b"[%b]" % b",".join(documents))
    if not isinstance(found, list) or len(found) != len(documents):
        raise OpaWasmError("its entry point does not give one decision for each call")
    return [decision_from(each[0]) if each else UNDEFINED for each in found]
