"""The `graphfence_check` fixture. pytest imports this in every run, so it imports no torch."""

from collections.abc import Generator

import pytest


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
