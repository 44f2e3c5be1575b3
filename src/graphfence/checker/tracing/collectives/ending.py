"""Settles what is still open when the program, or the checked block, has run to its end."""

import gc
from collections.abc import Collection

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.calls import Outlasting
from graphfence.checker.analysis.phrases import place
from graphfence.checker.tracing.tensors import held_by_program
from graphfence.checker.tracing.tracer import Tracer


def conclude(tracer: Tracer, goes_on: bool, delivered: Collection[int]) -> None:
    """`delivered` has the tokens of the latest messages that are known to have arrived."""
    with tracer.caught_up() as detector:
        is_open = bool(detector.results.copies) or (goes_on and bool(detector.unwaited()))
    held: set[ev.Allocation] = set()
    if is_open:
        gc.collect()
        held = tracer.muted(held_by_program)
    with tracer.caught_up() as detector:
        detector.results.finish(held)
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
