"""The `graphfence_check` fixture, and the names of tests for `graphfence check`.

pytest imports this in every run, so it imports no torch.
"""

from collections.abc import Generator

import pytest

from graphfence.checker.runs.which_test import log_test, start_log


def pytest_configure() -> None:
    start_log()


def pytest_runtest_logstart(nodeid: str) -> None:
    log_test(nodeid)


def pytest_sessionfinish() -> None:
    log_test("")


@pytest.fixture
def graphfence_check() -> None:
    """Runs the test inside graphfence.checking(): it fails unless it is clean."""


# A fixture could only raise at teardown, which pytest counts as an error after a pass.
@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    if "graphfence_check" not in getattr(item, "fixturenames", ()):
        return (yield)
    from graphfence.checker.runs.checking import checked_block

    def show_output() -> None:
        if capture := item.config.pluginmanager.getplugin("capturemanager"):
            capture.suspend(in_=True)

    with checked_block(before_exit=show_output):
        return (yield)
