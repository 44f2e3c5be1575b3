"""`graphfence generate`."""

import logging
import os
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from graphfence.cli.groups import with_groups
from graphfence.cli.model import ModelFlags
from graphfence.cli.output import JsonOption, deliver, json_text, print_pieces, refuse_overwrites
from graphfence.cli.settings import SettingFlags
from graphfence.distributed.launch.interrupts import second_signal_exits
from graphfence.distributed.launch.progress import progress
from graphfence.distributed.launch.rank import is_first_rank
from graphfence.errors import InputError

if TYPE_CHECKING:
    from graphfence.inference.engine.model import Model, RequestBuilder

log = logging.getLogger(__name__)


@with_groups
def generate(
    *,
    prompt: Annotated[
        list[str] | None, typer.Option(help="Text to continue. Repeat it for a batch.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Apply the chat template.")] = False,
    logprobs: Annotated[
        int | None, typer.Option(help="Give log-probabilities, with this many alternatives.")
    ] = None,
    logprobs_mode: Annotated[
        str | None,
        typer.Option(help="raw, or processed: after penalties, temperature and cuts."),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--input", metavar="FILE", help="A JSON object on each line. - is standard input."
        ),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            "--output",
            metavar="FILE",
            help="The results of --input. A later run resumes the file. - is standard output.",
        ),
    ] = None,
    setting_flags: SettingFlags,
    model_flags: ModelFlags,
    json: JsonOption = None,
) -> None:
    """Generate text on one or more ranks. Settings left out come from the checkpoint."""
    if bool(prompt) == (source is not None):
        raise InputError("give either --prompt or --input")
    if target is not None and source is None:
        raise InputError("--output holds the results of --input: for --prompt, use --json")
    if json is not None and source is not None:
        raise InputError("--json holds the results of --prompt: for --input, use --output")
    if logprobs is not None and prompt and json is None:
        raise InputError("log-probabilities are not printed: add --json FILE to get them")
    from graphfence.inference.engine.model import RequestBuilder

    with second_signal_exits(), progress():
        began = time.perf_counter()
        settings = setting_flags.settings() | ({"chat": True} if chat else {})
        settings |= {} if logprobs is None else {"logprobs": logprobs}
        settings |= {} if logprobs_mode is None else {"logprobs_mode": logprobs_mode}
        builder = RequestBuilder(model_flags.open(), settings, setting_flags.system)
        inputs: dict[str, Sequence[Path | str | None]]
        inputs = {**model_flags.paths(builder.model), **setting_flags.paths()}
        if source is not None:
            source_file, target_file = _file_or_stream(source), _file_or_stream(target)
            refuse_overwrites(
                {"--output": target_file or Path("/dev/stdout")},
                {"--input": [source_file or "/dev/stdin"], **inputs},
            )
            _from_file(builder, source_file, target_file)
        elif prompt:
            refuse_overwrites({"--json": json}, inputs)
            _from_prompts(builder, prompt, json, began)


def _from_prompts(
    builder: "RequestBuilder", prompts: list[str], json: Path | None, began: float
) -> None:
    from graphfence.inference.engine.progress_bar import progress_bar
    from graphfence.inference.engine.running import (
        fail_incomplete_json,
        first_failure,
        pieces,
        result_fields,
    )
    from graphfence.inference.engine.timings import Stopwatch

    model = builder.model
    generations = [model.begin(request) for request in builder.requests(prompts)]
    streams = len(prompts) == 1 and is_first_rank()
    with closing(model.start()) as engine, progress_bar(len(prompts)) as advance:
        watch = Stopwatch(engine, began)
        for generation in generations:
            engine.submit(generation)
        engine.run_until(lambda: all(each.token_ids or each.done for each in generations))
        watch.prefilled(generations)
        if streams:
            # The JSON file and the other ranks need the whole answer, even if the pipe closes.
            print_pieces(pieces(engine, generations[0]), to_the_end=bool(json) or model.in_job)
        while engine.busy and not streams:
            advance(sum(each.done for each in engine.step()))
        timings = watch.timings(model, generations)

    for generation in generations:
        fail_incomplete_json(generation, limit_name="--max-new-tokens")
    outputs = [result_fields(each) for each in generations]
    texts = [f"[{n}] {each['text']}" for n, each in enumerate(outputs, start=1) if "text" in each]
    if any(each.token_ids for each in generations):
        fields = {"outputs": outputs, "timings": timings}
        deliver("" if streams else "\n".join(texts), (json, lambda: json_text(fields)))
    cut = sum(each.get("finish_reason") == "length" for each in outputs)
    _note_cut_short(builder, cut, len(outputs))
    if (error := first_failure(generations)) is not None:
        raise error
    if is_first_rank():
        kept = _kept(model, timings["tokens_per_step"])
        print(f"{_where(model)}\n{_summary(timings)}{kept}", file=sys.stderr)


def _from_file(builder: "RequestBuilder", source: Path | None, target: Path | None) -> None:
    from graphfence.inference.jsonl.run import run_file

    model = builder.model
    if not is_first_rank():
        return model.follow()
    run = run_file(builder, source, target)
    rows, tokens, seconds = run.rows, run.new_tokens, run.seconds
    if tokens:
        rate = f"{tokens:,} new tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s"
        print(f"{_where(model)}\n{rate}{_kept(model, run.tokens_per_step)}", file=sys.stderr)
    _note_cut_short(builder, rows.cut_short, rows.count)
    if rows.errors:
        raise InputError(
            f"{rows.errors:,} of {rows.count:,} lines have an error in {rows.name}, "
            f"such as {rows.first_error}"
        )
    print(f"all {rows.count:,} lines have their output in {rows.name}", file=sys.stderr)


def _note_cut_short(builder: "RequestBuilder", cut: int, total: int) -> None:
    # With --ignore-eos, every answer is meant to run to its limit.
    if cut and not builder.settings.get("ignore_eos"):
        which = "the answer was" if total == 1 else f"{cut:,} of {total:,} answers were"
        log.warning("%s cut short by the token limit, which --max-new-tokens sets", which)


def _file_or_stream(name: str | None) -> Path | None:
    """None stands for a standard stream, which is what "-" means."""
    return None if name in (None, "-") else Path(os.path.expanduser(str(name)))


def _where(model: "Model") -> str:
    options = model.options
    kernels = "tuned" if options.tuned else "reference"
    return f"{model.ranks} x {options.device}, {options.dtype}, {options.mode}, {kernels} kernels"


def _kept(model: "Model", per_step: float | None) -> str:
    return f", {per_step:.2f} tokens kept per step" if model.options.draft and per_step else ""


def _summary(timings: dict[str, float | None]) -> str:
    phases = ("load", "compile", "prefill", "decode")
    line = ", ".join(f"{phase} {timings[f'{phase}_seconds']:.2f} s" for phase in phases)
    tokens, gigabytes = timings["tokens_per_second"], timings["gigabytes_per_second"]
    return line if tokens is None else f"{line}: {tokens:.1f} tokens/s, {gigabytes:.1f} GB/s"
