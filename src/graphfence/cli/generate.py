"""`graphfence generate`."""

import sys
import time
from contextlib import closing
from dataclasses import asdict
from typing import Annotated

import typer

from graphfence.cli import options as shared
from graphfence.cli.output import JsonOption, deliver, json_text
from graphfence.launch.progress import progress
from graphfence.launch.rank import is_first_rank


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
    from graphfence.inference.engine.generation import Generation
    from graphfence.inference.engine.settings import make_request, note_unapplied
    from graphfence.inference.engine.start import resolve_ranks, start_engine
    from graphfence.inference.runtime.options import resolve_options

    with progress():
        began = time.perf_counter()
        checkpoint = open_checkpoint(model)
        options = resolve_options(mode, device, dtype, collectives, checkpoint.dtype)
        ranks = resolve_ranks(checkpoint, ranks)
        tokenizer = open_tokenizer(checkpoint)
        spec = checkpoint.spec
        settings: dict[str, object] = {
            "chat": chat,
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
        }
        settings |= {"top_k": top_k, "top_p": top_p, "seed": seed}
        requests = [
            make_request(checkpoint, tokenizer, p, settings, i) for i, p in enumerate(prompt)
        ]
        generations = [Generation(request, tokenizer, spec.vocabulary) for request in requests]
        note_unapplied(checkpoint)
        streams, shown = len(prompt) == 1 and is_first_rank(), 0
        with closing(start_engine(checkpoint, options, ranks)) as engine:

            def clock() -> float:
                return time.perf_counter() - engine.statistics().compile_seconds

            loaded = prefilled = clock()
            for generation in generations:
                engine.submit(generation)
            try:
                while engine.busy:
                    prefilling = not all(each.token_ids for each in generations)
                    engine.step()
                    prefilled = clock() if prefilling else prefilled
                    if streams:
                        print(generations[0].text[shown:], end="", flush=True)
                        shown = len(generations[0].text)
            finally:
                # Also before an error, which would else join the text's last line.
                if streams and generations[0].token_ids:
                    print(flush=True)
            decode_seconds = clock() - prefilled

    for generation in generations:
        if generation.error is not None:
            raise generation.error
    outputs = [generation.output() for generation in generations]
    decoded = [len(output.token_ids) - 1 for output in outputs]
    elements = sum(
        max(decoded) * spec.weights_per_step(shard)
        + sum(
            count * spec.cache_per_step(shard, len(output.prompt_ids) + count // 2)
            for output, count in zip(outputs, decoded, strict=True)
        )
        for shard in spec.shards(ranks)
    )
    gigabytes = elements * options.torch_dtype.itemsize / 1e9
    timings = {
        "load_seconds": loaded - began,
        "compile_seconds": engine.statistics().compile_seconds,
        "prefill_seconds": prefilled - loaded,
        "decode_seconds": decode_seconds,
        "tokens_per_second": sum(decoded) / decode_seconds if any(decoded) else None,
        "gigabytes_per_second": gigabytes / decode_seconds if any(decoded) else None,
    }
    fields = {"outputs": [asdict(output) for output in outputs], "timings": timings}
    texts = (f"[{index}] {output.text}" for index, output in enumerate(outputs, start=1))
    deliver("" if streams else "\n".join(texts), (json, lambda: json_text(fields)))
    if is_first_rank():
        kernels = "tuned" if options.tuned else "reference"
        where = f"{ranks} x {options.device}, {options.dtype}, {options.mode}, {kernels} kernels"
        print(f"{where}\n{_summary(timings)}", file=sys.stderr)


def _summary(timings: dict[str, float | None]) -> str:
    phases = ("load", "compile", "prefill", "decode")
    line = ", ".join(f"{phase} {timings[f'{phase}_seconds']:.2f} s" for phase in phases)
    tokens, gigabytes = timings["tokens_per_second"], timings["gigabytes_per_second"]
    return line if tokens is None else f"{line}: {tokens:.1f} tokens/s, {gigabytes:.1f} GB/s"
