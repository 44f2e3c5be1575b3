"""`graphfence parity`."""

import logging
import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from graphfence.cli import options as shared
from graphfence.cli.output import JsonOption, deliver, json_text, refuse_overwrites
from graphfence.distributed.launch.program import files_named_by, runnable
from graphfence.distributed.launch.progress import progress
from graphfence.distributed.launch.rank import is_rank, lasting_imports
from graphfence.errors import GraphfenceError, InputError, RankError

log = logging.getLogger(__name__)
_FP8_NOTE = (
    "rounding to fp8 widens the tolerances: for a tighter comparison add --exact, or use "
    "--activations full and no --kv-cache-dtype"
)


class ParityCommand(TyperCommand):
    """Options may follow a model's name, but what follows a script's name is the script's."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = (each for each in self.params if not getattr(each, "is_flag", True))
        take_values = {name for option in options for name in option.opts}
        position = 0
        while position < len(args) and args[position].startswith("-"):
            position += 2 if args[position] in take_values else 1
        if position < len(args) and _is_script(args[position]):
            ctx.allow_interspersed_args = False
        return super().parse_args(ctx, args)


def parity(
    model: Annotated[
        str,
        typer.Argument(
            metavar="SCRIPT.py|MODEL",
            help="A PyTorch script; or a hub id, a folder, or a seeded model such as random:8b.",
        ),
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's arguments.")
    ] = None,
    ranks: Annotated[
        str | None,
        typer.Option(
            help="Rank counts, such as 1,2,4. Default: 1,2 for a script; 2, or torchrun's, for a "
            "model."
        ),
    ] = None,
    modes: Annotated[
        str | None,
        typer.Option(
            help="Some of eager,compile,reduce-overhead and, for a model, graph. Default: all "
            "that can run here."
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Compare a script's first N steps. Default: 5."),
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="S", help="Give up on a run of a script after S seconds."),
    ] = None,
    device: shared.DeviceOption = None,
    dtype: shared.DtypeOption = None,
    collectives: shared.CollectivesOption = "auto",
    adapter: shared.AdapterOption = None,
    revision: shared.RevisionOption = None,
    weights: shared.WeightsOption = None,
    activations: shared.ActivationsOption = "auto",
    kv_cache_dtype: shared.KvCacheDtypeOption = "auto",
    max_model_len: shared.MaxModelLenOption = None,
    exact: shared.ExactOption = False,
    json: JsonOption = None,
) -> None:
    """Run a script or a model in several modes and at several rank counts, and compare them."""
    counts = None if ranks is None else _counts(ranks)
    asked = None if modes is None else _items(modes)
    if _is_script(model):
        chosen_for_it = {collectives, activations, kv_cache_dtype} != {"auto"} or max_model_len
        if device or dtype or adapter or revision or weights or exact or chosen_for_it:
            raise InputError(
                "a script chooses its own model, device and dtype: give it only --ranks, --modes, "
                "--steps, --timeout and --json"
            )
        program = [model, *(arguments or [])]
        raise typer.Exit(_compare_script(program, counts or [1, 2], asked, steps, timeout, json))
    if arguments or steps or timeout is not None:
        raise InputError(
            f"{model} is not a Python script: --steps, --timeout and arguments go with a script"
        )

    with lasting_imports():
        import torch

        from graphfence.inference.checkpoints.checkpoint import open_checkpoint
        from graphfence.inference.checkpoints.weights import find_weights
        from graphfence.inference.engine.start import resolve_ranks
        from graphfence.inference.runtime.exact import exact_spec
        from graphfence.inference.runtime.job import job_size
        from graphfence.inference.runtime.memory import require_memory
        from graphfence.inference.runtime.options import resolve_options
        from graphfence.parity.experiment import Experiment
        from graphfence.parity.job import compare_on, leaving_together
        from graphfence.parity.results import Outcome, choose_modes, not_run
        from graphfence.parity.text import render

    with progress():
        open_model = partial(
            open_checkpoint,
            model,
            adapter=adapter,
            revision=revision,
            weights=weights,
            max_model_len=max_model_len,
        )
        checkpoint = open_model(activations=activations, kv_cache_dtype=kv_cache_dtype)
        refuse_overwrites({"--json": json}, {"a file of the model": checkpoint.paths()})
        options = resolve_options(
            "eager", device, dtype, collectives, checkpoint.dtype, exact=exact
        )
        can_capture = options.backend == "nccl"
        chosen, impossible = choose_modes(asked, can_capture)
        size = job_size()
        counts = [resolve_ranks(checkpoint, count) for count in counts or [size or 2]]
        if exact:
            exact_spec(checkpoint.spec, options.tuned).shards(max(counts))
        if size and counts != [size]:
            raise InputError(
                f"this job has {size} ranks, and compares only those: leave out --ranks"
            )
        try:
            require_memory(checkpoint.spec, 1, torch.device(options.device), options.torch_dtype)
        except InputError as error:
            raise InputError(f"parity needs the whole model on one device, and {error}") from None

        experiment = Experiment(find_weights(checkpoint), options, tuple(chosen), checkpoint.origin)
        outcome, failure = Outcome(), None
        quantization = checkpoint.quantization
        if kv_cache_dtype == "fp8" or (quantization and quantization.rounds_inputs):
            experiment = replace(experiment, unrounded=find_weights(open_model(activations="full")))
            outcome = Outcome(notes=() if exact else (_FP8_NOTE,))
        for index, count in enumerate(counts):
            log.info("starting %d x %s", count, options.device)
            try:
                outcome += compare_on(count, experiment)
            except RankError as error:
                failure = error
                outcome += not_run(chosen, counts[index:], "a rank failed")
                break
            experiment = replace(experiment, origin=None)

    outcome += not_run(impossible, counts, "no CUDA graphs", excused=True)
    title = f"{model}, {options.dtype}, {options.device}: relative error"
    table = f"{title}\n\n{render(outcome)}" if outcome.runs else ""
    try:
        with leaving_together():
            deliver(table, (json, lambda: json_text(outcome.json_fields())))
    except GraphfenceError as error:
        raise (RankError(f"{error}, and {failure}") if failure else error) from None
    raise failure or typer.Exit(outcome.exit_code)


def _is_script(name: str) -> bool:
    return name.endswith(".py") and not os.path.isdir(name)


def _compare_script(
    program: list[str],
    counts: list[int],
    modes: list[str] | None,
    steps: int | None,
    timeout: float | None,
    json: Path | None,
) -> int:
    """Prints the report, and returns the exit code."""
    if is_rank():
        raise InputError("parity starts a script's ranks itself: run it without torchrun")
    if timeout is not None and not 0 < timeout < math.inf:
        raise InputError(f"--timeout {timeout:g}: give a number of seconds above 0")
    program = runnable(program, module=False)
    named = {"the script or one of its arguments": files_named_by(program)}
    refuse_overwrites({"--json": json}, named)
    with lasting_imports():
        from graphfence.parity.scripts.comparison import DEFAULT_STEPS, compare_script

    with progress():
        report = compare_script(program, counts, modes, steps or DEFAULT_STEPS, timeout)
    text = f"{program[0]}: relative error\n\n{report.text()}"
    deliver(text, (json, lambda: json_text(report.json_fields())))
    return report.outcome.exit_code


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _counts(text: str) -> list[int]:
    try:
        return sorted(set(map(int, _items(text))))
    except ValueError:
        raise InputError(f"--ranks is {text!r}: give whole numbers, such as 2,4,8") from None
