"""`graphfence generate`."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from graphfence.cli import options as shared
from graphfence.cli.output import JsonOption, deliver, json_text
from graphfence.launch.progress import progress
from graphfence.launch.rank import is_first_rank

if TYPE_CHECKING:
    from graphfence.inference.checkpoints.tokenizer import Tokenizer
    from graphfence.inference.engine.loop import Step


def generate(
    model: shared.ModelArgument,
    prompt: Annotated[list[str], typer.Option(help="Text to continue. Repeat it for a batch.")],
    chat: Annotated[bool, typer.Option("--chat", help="Apply the chat template.")] = False,
    max_new_tokens: Annotated[int | None, typer.Option(help="The most tokens to add.")] = None,
    temperature: shared.TemperatureOption = None,
    top_k: shared.TopKOption = None,
    top_p: shared.TopPOption = None,
    seed: Annotated[int | None, typer.Option(help="The same seed draws the same tokens.")] = None,
    ranks: shared.RanksOption = None,
    mode: shared.ModeOption = None,
    device: shared.DeviceOption = None,
    dtype: shared.DtypeOption = None,
    collectives: shared.CollectivesOption = "auto",
    json: JsonOption = None,
) -> None:
    """Generate text on one or more ranks. Settings left out come from the checkpoint."""
    from graphfence.inference.checkpoints.checkpoint import open_checkpoint
    from graphfence.inference.checkpoints.tokenizer import open_tokenizer
    from graphfence.inference.engine import loop, results
    from graphfence.inference.engine.options import resolve_options
    from graphfence.inference.engine.request import make_request, note_unapplied
    from graphfence.inference.engine.start import resolve_ranks, start_engine

    with progress():
        began = time.perf_counter()
        checkpoint = open_checkpoint(model)
        options = resolve_options(mode, device, dtype, collectives, checkpoint.dtype)
        ranks = resolve_ranks(checkpoint, ranks)
        tokenizer = open_tokenizer(checkpoint)
        request = make_request(
            checkpoint,
            tokenizer,
            prompt,
            chat=chat,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
        )
        assert tokenizer is not None
        note_unapplied(checkpoint)
        streams = len(prompt) == 1 and is_first_rank()
        with closing(start_engine(checkpoint, options, ranks)) as engine:
            load_seconds = time.perf_counter() - began
            running = engine.run(loop.generate, request)
            steps = _print_as_they_come(running, tokenizer) if streams else list(running)

    outputs = results.outputs(request, steps, tokenizer)
    rates = results.timings(request, steps, checkpoint.spec, ranks, options.torch_dtype.itemsize)
    timings = {"load_seconds": load_seconds, **rates}
    fields = {"outputs": [asdict(output) for output in outputs], "timings": timings}
    texts = (f"[{index}] {output.text}" for index, output in enumerate(outputs, start=1))
    deliver("" if streams else "\n".join(texts), (json, lambda: json_text(fields)))
    if is_first_rank():
        kernels = "tuned" if options.tuned else "reference"
        where = f"{ranks} x {options.device}, {options.dtype}, {options.mode}, {kernels} kernels"
        print(f"{where}\n{_summary(timings)}", file=sys.stderr)


def _print_as_they_come(running: Iterable["Step"], tokenizer: "Tokenizer") -> list["Step"]:
    from graphfence.inference.checkpoints.tokenizer import whole_characters

    steps = []

    def tokens() -> Iterator[int]:
        for step in running:
            steps.append(step)
            yield from (token for token in step.tokens if token is not None)

    try:
        for piece in whole_characters(tokenizer, tokens()):
            print(piece, end="", flush=True)
    finally:
        # Also before an error, which would else join the text's last line.
        if steps:
            print(flush=True)
    return steps


def _summary(timings: dict[str, float | None]) -> str:
    phases = ("load", "compile", "prefill", "decode")
    line = ", ".join(f"{phase} {timings[f'{phase}_seconds']:.2f} s" for phase in phases)
    tokens, gigabytes = timings["tokens_per_second"], timings["gigabytes_per_second"]
    return line if tokens is None else f"{line}: {tokens:.1f} tokens/s, {gigabytes:.1f} GB/s"
