"""One database is filled by the last release, upgraded, and then held to every promise.

A promise is a generator function, named `promise_...`, in one of the modules below. Up to its
`yield` it runs against the last release, and after it against this one. Each has its own callers.
"""

import pytest

from tests.support.waiting import until
from tests.upgrade import authority, effects, receipts
from tests.upgrade.installation import Installation

# Receipts come last, so that their exports hold all that the others did.
PROMISES = {
    name.removeprefix("promise_"): promise
    for module in (authority, effects, receipts)
    for name, promise in vars(module).items()
    if name.startswith("promise_")
}
ONE_MONTH = "select date_trunc('month', now() + '5 min', 'UTC') = date_trunc('month', now(), 'UTC')"


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory, new_database, tool):
    with Installation(tmp_path_factory.mktemp("upgrade"), new_database(), tool) as site:
        until(lambda: site.sql(ONE_MONTH)[0][0], 310)  # so that no budget starts afresh
        site.install()
        begun = {name: promise(site) for name, promise in PROMISES.items()}
        for each in begun.values():
            next(each)
        site.upgrade()
        yield begun
        site.check_logs()


@pytest.mark.long
@pytest.mark.parametrize("promise", PROMISES)
def test_after_an_upgrade(upgraded, promise):
    assert list(upgraded[promise]) == [], "a promise yields once"
