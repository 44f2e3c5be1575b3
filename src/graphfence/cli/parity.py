"""`graphfence parity`."""

import logging
from dataclasses import replace
from typing import Annotated

import typer

from graphfence.cli import options as shared
from graphfence.cli.output import JsonOption, deliver, json_text
from graphfence.distributed.launch.progress import progress
from graphfence.distributed.launch.rank import lasting_imports
from graphfence.errors import GraphfenceError, InputError, RankError

log = logging.getLogger(__name__)


def parity(
    model: shared.ModelArgument,
    ranks: Annotated[
        str | None, typer.Option(help="Rank counts, such as 2,4,8. Default: 2, or torchrun's.")
    ] = None,
    modes: Annotated[
        str | None,
        typer.Option(help="Of eager,compile,reduce-overhead,graph. Default: all that run here."),
    ] = None,
    device: shared.DeviceOption = None,
    dtype: shared.DtypeOption = None,
    collectives: shared.CollectivesOption = "auto",
    adapter: shared.AdapterOption = None,
    revision: shared.RevisionOption = None,
    weights: shared.WeightsOption = None,
    exact: shared.ExactOption = False,
    json: JsonOption = None,
) -> None:
    """Compare modes and rank counts with one rank, and with transformers."""
    counts = None if ranks is None else _counts(ranks)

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
        checkpoint = open_checkpoint(model, adapter=adapter, revision=revision, weights=weights)
        options = resolve_options(
            "eager", device, dtype, collectives, checkpoint.dtype, exact=exact
        )
        can_capture = options.backend == "nccl"
        chosen, impossible = choose_modes(None if modes is None else _items(modes), can_capture)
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


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _counts(text: str) -> list[int]:
    try:
        return sorted(set(map(int, _items(text))))
    except ValueError:
        raise InputError(f"--ranks is {text!r}: give whole numbers, such as 2,4,8") from None
