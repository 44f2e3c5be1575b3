"""`graphfence generate`."""

import logging
import os
import sys
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from graphfence.cli.groups import with_groups
from graphfence.cli.model import ModelFlags
from graphfence.cli.output import JsonOption, deliver, json_text, print_pieces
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
    source: Annotated[
        Path | None, typer.Option("--input", help="A file with a JSON object for each prompt.")
    ] = None,
    target: Annotated[
        Path | None, typer.Option("--output", help="The file for its results. A run resumes it.")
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
    from graphfence.inference.engine.model import RequestBuilder

    with second_signal_exits(), progress():
        began = time.perf_counter()
        settings = setting_flags.settings() | ({"chat": True} if chat else {})
        settings |= {} if logprobs is None else {"logprobs": logprobs}
        call = RequestBuilder(model_flags.open(), settings, setting_flags.system)
        if source is not None:
            _from_file(call, _at_home(source), target and _at_home(target))
        elif prompt:
            _from_prompts(call, prompt, json, began)


def _from_prompts(
    call: "RequestBuilder", prompts: list[str], json: Path | None, began: float
) -> None:
    from graphfence.inference.engine.progress_bar import progress_bar
    from graphfence.inference.engine.running import first_failure, pieces
    from graphfence.inference.engine.timings import Stopwatch

    model = call.model
    generations = [model.begin(request) for request in call.requests(prompts)]
    if "logprobs" in call.settings and json is None:
        log.warning("log-probabilities are written only with --json")
    streams = len(prompts) == 1 and is_first_rank()
    with closing(model.start()) as engine, progress_bar(len(prompts)) as advance:
        watch = Stopwatch(engine, began)
        for generation in generations:
            engine.submit(generation)
        engine.run_until(lambda: all(each.token_ids or each.done for each in generations))
        watch.prefilled(generations)
        if streams:
            # Somebody else needs the rest: the file, or the other ranks.
            print_pieces(pieces(engine, generations[0]), to_the_end=bool(json) or model.in_job)
        while engine.busy and not streams:
            advance(sum(each.done for each in engine.step()))
        timings = watch.timings(model, generations)

    outputs = [
        asdict(each.output()) if each.error is None else {"error": str(each.error)}
        for each in generations
    ]
    texts = [f"[{n}] {each['text']}" for n, each in enumerate(outputs, start=1) if "text" in each]
    if texts:
        fields = {"outputs": outputs, "timings": timings}
        deliver("" if streams else "\n".join(texts), (json, lambda: json_text(fields)))
    if (error := first_failure(generations)) is not None:
        raise error
    if is_first_rank():
        kept = _kept(model, timings["tokens_per_step"])
        print(f"{_where(model)}\n{_summary(timings)}{kept}", file=sys.stderr)


def _from_file(call: "RequestBuilder", source: Path, target: Path | None) -> None:
    from graphfence.inference.jsonl.run import run_file

    if not is_first_rank():
        return call.model.follow()
    rows, tokens, seconds, per_step = run_file(call, source, target)
    if tokens:
        rate = f"{tokens:,} new tokens in {seconds:.2f} s: {tokens / seconds:.1f} tokens/s"
        print(f"{_where(call.model)}\n{rate}{_kept(call.model, per_step)}", file=sys.stderr)
    if rows.errors:
        raise InputError(
            f"{rows.errors:,} of {rows.count:,} lines have an error in {rows.name}, "
            f"such as {rows.first_error}"
        )
    print(f"all {rows.count:,} lines have their output in {rows.name}", file=sys.stderr)


def _at_home(path: Path) -> Path:
    return Path(os.path.expanduser(path))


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
