"""`graphfence bench`."""

import re
import sys
from dataclasses import asdict
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any

import typer

from graphfence.cli import options as shared
from graphfence.cli.groups import with_groups
from graphfence.cli.model import ModelFlags
from graphfence.cli.output import JsonOption, deliver, json_text, refuse_overwrites
from graphfence.distributed.launch.progress import progress
from graphfence.errors import InputError

if TYPE_CHECKING:
    from graphfence.bench.contenders import Setup
    from graphfence.bench.measure import Workload

_PEERS_HELP = (
    "Peers, with commas between: inductor, inductor-int8, transformers, another mode, nccl, "
    "plain (with no --exact and no --draft), wide (with no --weights); or none. "
    "Default: inductor, or for quantized weights inductor-int8, and transformers, where they apply."
)


@with_groups
def bench(
    flags: ModelFlags,
    against: Annotated[str | None, typer.Option(help=_PEERS_HELP)] = None,
    batch: Annotated[int, typer.Option(min=1, help="Sequences decoded together.")] = 1,
    context: Annotated[int, typer.Option(min=1, help="Tokens in each prompt.")] = 128,
    new_tokens: Annotated[int, typer.Option(min=8, help="Tokens to generate.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, help="Timed calls.")] = 5,
    requests: Annotated[
        int | None,
        typer.Option(min=1, max=100_000, help="Time so many requests of mixed lengths instead."),
    ] = None,
    lengths: Annotated[
        str, typer.Option(help="With --requests: the range of prompts' and outputs' lengths.")
    ] = "100:1024",
    shard_of: Annotated[
        int, typer.Option(min=1, help="Time one rank of this many, with no collectives.")
    ] = 1,
    temperature: shared.TemperatureOption = None,
    top_k: shared.TopKOption = None,
    top_p: shared.TopPOption = None,
    json: JsonOption = None,
) -> None:
    """Time decoding beside its peers, and against the memory bandwidth. Greedy by default."""
    from graphfence.bench.contenders import Setup
    from graphfence.bench.measure import Workload
    from graphfence.inference.engine.environment import device_name

    opened, model = flags.open(), flags.model
    refuse_overwrites({"--json": json}, flags.paths(opened))
    checkpoint, options, ranks = opened.checkpoint, opened.options, opened.ranks
    if against is None:
        quantized = checkpoint.quantization
        inductor = "inductor-int8" if quantized else "inductor"
        static = (
            requests is None and checkpoint.spec.experts is None and flags.kv_cache_dtype == "auto"
        )
        static = static and not checkpoint.spec.is_recurrent
        applies = {inductor: static, "transformers": shard_of == 1}
        if quantized and quantized.layout and checkpoint.files:
            applies["transformers"] = False
            print("note: transformers is not timed on a quantized checkpoint", file=sys.stderr)
        if checkpoint.adapter and not find_spec("peft"):
            applies["transformers"] = False
            print("note: transformers is not timed, as an adapter needs peft", file=sys.stderr)
        against = ",".join(name for name in applies if applies[name] and ranks == 1)
    peers = [name for name in against.replace(",", " ").split() if name != "none"]
    if temperature is None:
        cuts = (top_k or 0) > 0 or (top_p is not None and top_p < 1)
        temperature = 1.0 if cuts else 0.0
    sampling = {
        "temperature": temperature,
        "top_k": top_k or 0,
        "top_p": 1 if top_p is None else top_p,
    }
    setup = Setup(checkpoint, options, ranks, shard_of, sampling)
    with progress("graphfence.bench"):
        if requests is None:
            lines, fields = _one_batch(setup, peers, Workload(batch, context, new_tokens, repeats))
        else:
            lines, fields = _mixed_load(setup, peers, requests, lengths)

    hardware = device_name(options.device)
    facts = {"model": model, "hardware": hardware, "ranks": ranks, "shard_of": shard_of}
    stated = checkpoint.quantization
    facts["weights"] = weights = stated and (stated.repack or stated.layout)
    dtype = f"{weights} weights, {options.dtype}" if weights else options.dtype
    lines.insert(0, f"{model} on {ranks} x {hardware}, {dtype}, {options.mode}")
    if shard_of > 1:
        lines.insert(1, f"one rank of {shard_of} alone: its collectives are left out")
    deliver("\n".join(lines), (json, lambda: json_text({**facts, **asdict(options), **fields})))


def _one_batch(
    setup: "Setup", peers: list[str], workload: "Workload"
) -> tuple[list[str], dict[str, Any]]:
    from graphfence.bench.measure import compare

    comparison = compare(setup, peers, workload)
    step_bytes, bandwidth = comparison.bytes_per_step, comparison.bytes_per_second
    longest = workload.context + workload.new_tokens
    lines = [
        f"batch {workload.batch}, context {workload.context} to {longest}: a step reads "
        f"{step_bytes / 1e9:.2f} GB, which at the measured {bandwidth / 1e9:.0f} GB/s takes "
        f"{step_bytes / bandwidth * 1e3:.3f} ms\n",
        f"{'':16}{'step ms':>9}{'tokens/s':>10}{'of limit':>10}"
        f"{'prefill ms':>12}{'tokens/s with it':>18}",
    ]
    lines += (
        f"{row.name:16}{row.step_ms:9.3f}{row.tokens_per_second:10.1f}"
        f"{row.bandwidth_share:10.0%}{row.prefill_ms:12.2f}"
        f"{row.tokens_per_second_with_prefill:18.1f}"
        for row in comparison.results
    )
    return lines, {**asdict(workload), **asdict(comparison)}


def _mixed_load(
    setup: "Setup", peers: list[str], requests: int, lengths: str
) -> tuple[list[str], dict[str, Any]]:
    from graphfence.bench.mixed import MixedLoad, compare_mixed

    found = re.fullmatch(r"(\d{1,9}):(\d{1,9})", lengths)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise InputError(f"--lengths is {lengths!r}: give the least and the most, as in 100:1024")
    load = MixedLoad(requests, int(found[1]), int(found[2]))
    comparison = compare_mixed(setup, peers, load)
    lines = [
        f"{requests} requests, {comparison.prompt_tokens:,} tokens in and "
        f"{comparison.output_tokens:,} out: at the measured "
        f"{comparison.bytes_per_second / 1e9:.0f} GB/s and "
        f"{comparison.operations_per_second / 1e12:.3g} TFLOP/s the limit is "
        f"{comparison.limit_tokens_per_second:,.0f} tokens/s\n",
        f"{'':16}{'seconds':>9}{'tokens/s':>10}{'of limit':>10}",
    ]
    lines += (
        f"{row.name:16}{row.seconds:9.2f}{row.tokens_per_second:10.1f}{row.limit_share:10.0%}"
        for row in comparison.results
    )
    return lines, {**asdict(load), **asdict(comparison)}
