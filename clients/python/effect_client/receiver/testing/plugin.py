"""The pytest fixture `effect_gateway`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from effect_client.receiver.testing import Gateway, Rig


@pytest.fixture(scope="session")
def _effect_gateways(
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator[Callable[[str, str], Gateway]]:
    with ExitStack() as stack:

        @cache
        def gateway(tool: str, settings: str) -> Gateway:
            folder = tmp_path_factory.mktemp("effect-gateway")
            return stack.enter_context(Gateway(folder, tool, settings))

        yield gateway


@pytest.fixture
def effect_gateway(_effect_gateways: Callable[[str, str], Gateway]) -> Iterator[Callable[..., Rig]]:
    """`effect_gateway(tool, command)` starts a tool behind a gateway, and returns their Rig.

    Tests share the gateway. Each has a process of the tool and a caller of its own.
    """
    with ExitStack() as stack:

        def start(
            tool: str,
            command: str | Sequence[str],
            *,
            settings: str = 'recovery = "receiver"',
            env: Mapping[str, str] | None = None,
            cwd: Path | None = None,
        ) -> Rig:
            rig = Rig(_effect_gateways(tool, settings), command, env=env, cwd=cwd)
            stack.enter_context(rig).callback(rig.check_faults)
            return rig

        yield start
