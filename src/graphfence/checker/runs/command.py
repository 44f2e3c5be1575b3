"""`graphfence check --exec`: runs any command, with the checker in each Python process below it."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from graphfence.checker.analysis.outcome import Report
from graphfence.checker.report.merge import merge
from graphfence.checker.runs.boot.graphfence_startup import (
    FOLDER_VARIABLE,
    TESTS_VARIABLE,
    inherited,
)
from graphfence.checker.runs.ending import Ending
from graphfence.checker.runs.process_tree import ProcessTree
from graphfence.checker.runs.settings import DEFAULTS, Settings
from graphfence.checker.runs.supervisor import supervise
from graphfence.checker.runs.which_test import PYTEST_VARIABLE
from graphfence.errors import InputError, one_line


def check_command(
    command: Sequence[str], env: Mapping[str, str] | None = None, settings: Settings = DEFAULTS
) -> Report:
    # These would belong to an outer test or check, which has started this one.
    outer = (PYTEST_VARIABLE, TESTS_VARIABLE, FOLDER_VARIABLE)
    with Ending(settings.timeout) as ending, ProcessTree(settings) as process_tree:
        given = inherited({**os.environ, **(env or {})}, process_tree.folder)
        given = {name: value for name, value in given.items() if name not in outer}
        try:
            child = subprocess.Popen(command, env={**given, FOLDER_VARIABLE: process_tree.folder})
        except OSError as error:
            hint = ": give the command's words without quotes" * (" " in command[0])
            raise InputError(f"cannot run {one_line(command[0])}: {error.strerror}{hint}") from None
        process_tree.below([child.pid], checked=False)
        try:
            reasons = _run_to_end(child, process_tree, ending)
        except BaseException:
            process_tree.stop()
            raise
        own, *parts = process_tree.parts()
        child.poll()
        merged = merge([Report(0, incomplete=reasons), own, *parts], own.ranks or 1, own.jobs)
        return ending.deliver(settings.judge(merged))


def _run_to_end(
    child: subprocess.Popen, process_tree: ProcessTree, ending: Ending
) -> tuple[str, ...]:
    """Returns the reasons why the run is incomplete, if it is."""
    reason = supervise(
        process_tree,
        is_over=lambda: child.poll() is not None and process_tree.has_settled(),
        stop_reason=ending.reason,
    )
    if reason:
        where = process_tree.location()
        process_tree.stop()
        return reason, *where
    if (code := child.returncode) < 0:
        return (f"the command was killed by {signal.Signals(-code).name}",)
    return (f"the command failed with exit code {code}",) if code else ()
