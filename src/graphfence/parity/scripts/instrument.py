"""Sets a rank up for one run, once its script has imported torch."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

from graphfence.compat.timing import AroundEachOp, OneAtATime, eager_random_numbers
from graphfence.parity.scripts import overrides
from graphfence.parity.scripts.output_taps import OutputTaps
from graphfence.parity.scripts.plan import RunPlan
from graphfence.parity.scripts.recorder import Recorder
from graphfence.parity.scripts.training_taps import TrainingTaps

# Never left: the process ends with the script.
_CONTEXTS = ExitStack()


def instrument(plan: RunPlan, folder: Path, rank: int) -> Callable[[], None]:
    """Returns the function to call when the script has reached its end."""
    recorder = Recorder(plan, folder, rank)
    overrides.seed_generators(offset=rank if plan.seeds_differ else 0)
    if not plan.dropout:
        overrides.turn_dropout_off(recorder.on_dropout)
    if plan.ranks > 1 and not plan.serialized:
        overrides.delay_collectives(_CONTEXTS, recorder.is_late)
    if plan.mode == "eager":
        torch.compiler.set_stance("force_eager")
        if plan.serialized:
            _CONTEXTS.enter_context(OneAtATime(device=None))
        _CONTEXTS.enter_context(AroundEachOp(recorder.tracker.before, recorder.after_op))
    else:
        _CONTEXTS.enter_context(eager_random_numbers())
    training = TrainingTaps(recorder)
    training.install()
    OutputTaps(recorder).install()

    def finish() -> None:
        training.at_end()
        recorder.finish()

    return finish
