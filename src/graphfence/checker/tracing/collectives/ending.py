"""Settles what is still open when the program, or the checked block, has run to its end."""

import gc
from collections.abc import Collection

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.calls import Outlasting
from graphfence.checker.analysis.phrases import place
from graphfence.checker.tracing.tracer import Tracer


def conclude(tracer: Tracer, goes_on: bool, delivered: Collection[int]) -> None:
    """Reports the lost results and missing waits that only the end can show.

    `goes_on` says that the program continues after a checked block. `delivered` has the tokens of
    the latest messages that are known to have arrived.
    """
    with tracer.caught_up() as detector:
        unwaited = detector.unwaited() if goes_on else []
    functional = (launch for launch in unwaited if launch.owed == "wait")
    outputs = {use.allocation for launch in functional for use in launch.uses if use.writes}
    if unwaited:
        # A handle in an unreachable cycle can no longer be waited for.
        gc.collect()
    held = tracer.settle_results(also=outputs)
    with tracer.caught_up() as detector:
        later = [each for each in detector.unwaited() if goes_on and _can_be_waited(each, held)]
        for launch in later:
            tracer.trusted(
                f"that the {launch.name} at {place(launch.location)} is waited for after the block"
            )
        tokens = {launch.token for launch in later}
        detector.finish(tokens)
    if goes_on:
        tracer.publish(Outlasting((*tokens, *delivered)))


def _can_be_waited(launch: ev.Launch, held: set[ev.Allocation]) -> bool:
    """A functional collective is waited for through its output, and any other by its handle."""
    outputs = [use.allocation for use in launch.uses if use.writes]
    return launch.owed != "wait" or not held.isdisjoint(outputs)
