"""What a run changes about its script: the compile mode, dropout, seeds and the ranks' timing.

The changes stay in place, because the process ends with the script.
"""

import functools
import inspect
import itertools
import random
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy
import torch
import torch.nn.functional as F

from graphfence.compat.timing import before_each_collective, stall

# Seeds that no script would choose, so that `torch.initial_seed()` tells whether it has set one.
_FIRST_SEED = 0x6772_6170
# Longer than for a model's own runs, as a script does more in Python between a launch and a use.
_STALL_SECONDS = 0.02
# After this many, stalls are ten times shorter, or a deep model's run would mostly be waiting.
_LONG_STALLS = 250
_DROPOUTS = (
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("alpha_dropout", "feature_alpha_dropout"),
)


def seed_generators(offset: int) -> None:
    """Makes a script that sets no seed repeatable."""
    random.seed(_FIRST_SEED + offset)
    numpy.random.seed(_FIRST_SEED + offset)
    torch.manual_seed(_FIRST_SEED + offset)


def script_has_seeded() -> bool:
    return torch.initial_seed() != _FIRST_SEED


def compile_arguments(given: Mapping[str, Any], mode: str) -> dict[str, Any]:
    """The script's keyword arguments to `torch.compile`, with CUDA graphs as `mode` has them."""
    arguments, graphs = dict(given), mode == "reduce-overhead"
    if arguments.get("options"):
        if graphs or "triton.cudagraphs" in arguments["options"]:
            arguments["options"] = {**arguments["options"], "triton.cudagraphs": graphs}
    elif str(arguments.get("mode")).startswith("max-autotune"):
        arguments["mode"] = "max-autotune" if graphs else "max-autotune-no-cudagraphs"
    elif graphs and arguments.get("backend") in (None, "inductor", "graphfence"):
        arguments |= {"mode": mode, "options": None}
    elif not graphs and arguments.get("mode") == "reduce-overhead":
        del arguments["mode"]
    return arguments


def turn_dropout_off(on_dropout: Callable[[], None]) -> None:
    """Calls `on_dropout` whenever eager code would have dropped something."""

    def without_rate(owner: Any, name: str, position: int, keyword: str, default: float) -> None:
        original = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            rate = args[position] if len(args) > position else kwargs.get(keyword, default)
            training = args[2] if position == 1 and len(args) > 2 else kwargs.get("training", True)
            if rate and training and not torch.compiler.is_compiling():
                on_dropout()
            if len(args) > position:
                return original(*args[:position], 0.0, *args[position + 1 :], **kwargs)
            return original(*args, **{**kwargs, keyword: 0.0})

        if inspect.isfunction(original):
            functools.update_wrapper(call, original)
        setattr(owner, name, call)

    for name in _DROPOUTS:
        without_rate(F, name, position=1, keyword="p", default=0.5)
    without_rate(F, "scaled_dot_product_attention", position=4, keyword="dropout_p", default=0.0)
    recurrent = torch.nn.RNNBase.check_forward_args

    def check_without_dropout(module: torch.nn.RNNBase, *args: Any) -> None:
        if module.dropout and module.training:
            on_dropout()
            module.dropout = 0.0
        recurrent(module, *args)

    torch.nn.RNNBase.check_forward_args = check_without_dropout  # type: ignore[assignment]


def delay_collectives(stack: ExitStack, is_late: Callable[[], bool]) -> None:
    """Holds this rank up before each collective while `is_late()`, so that races show on peers."""

    stalls = itertools.count()

    def delay(device: torch.device) -> None:
        if is_late():
            stall(device, _STALL_SECONDS / (1 if next(stalls) < _LONG_STALLS else 10))

    for kind in ("cpu", "cuda") if torch.backends.cuda.is_built() else ("cpu",):
        device = torch.device(kind)
        stack.enter_context(before_each_collective(functools.partial(delay, device), device))
