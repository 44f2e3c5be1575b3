"""`graphfence bench`."""

from dataclasses import asdict
from typing import Annotated

import typer

from graphfence.cli import options as shared
from graphfence.cli.output import JsonOption, deliver, json_text
from graphfence.launch.progress import progress

_PEERS_HELP = (
    "Peers, with commas between: inductor, transformers, another mode, nccl; or none. "
    "Default: inductor and transformers, where they apply."
)


def bench(
    model: shared.ModelArgument,
    against: Annotated[str | None, typer.Option(help=_PEERS_HELP)] = None,
    batch: Annotated[int, typer.Option(min=1, help="Sequences decoded together.")] = 1,
    context: Annotated[int, typer.Option(min=1, help="Tokens in each prompt.")] = 128,
    new_tokens: Annotated[int, typer.Option(min=8, help="Tokens to generate.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, help="Timed calls.")] = 5,
    shard_of: Annotated[
        int, typer.Option(min=1, help="Time one rank of this many, with no collectives.")
    ] = 1,
    temperature: shared.TemperatureOption = None,
    top_k: shared.TopKOption = None,
    top_p: shared.TopPOption = None,
    ranks: shared.RanksOption = None,
    mode: shared.ModeOption = None,
    device: shared.DeviceOption = None,
    dtype: shared.DtypeOption = None,
    collectives: shared.CollectivesOption = "auto",
    json: JsonOption = None,
) -> None:
    """Time decoding beside its peers, and against the memory bandwidth. Greedy by default."""
    from graphfence.bench.contenders import Setup
    from graphfence.bench.measure import Workload, compare
    from graphfence.inference.checkpoints.checkpoint import open_checkpoint
    from graphfence.inference.engine.environment import device_name
    from graphfence.inference.engine.options import resolve_options
    from graphfence.inference.engine.start import resolve_ranks

    checkpoint = open_checkpoint(model)
    options = resolve_options(mode, device, dtype, collectives, checkpoint.dtype)
    ranks = resolve_ranks(checkpoint, ranks)
    if against is None:
        against = "none" if ranks > 1 else "inductor" if shard_of > 1 else "inductor,transformers"
    peers = [name for name in against.replace(",", " ").split() if name != "none"]
    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None else 1.0
    sampling = {
        "temperature": temperature,
        "top_k": top_k or 0,
        "top_p": 1 if top_p is None else top_p,
    }
    workload = Workload(batch, context, new_tokens, repeats)
    with progress("graphfence.bench"):
        comparison = compare(Setup(checkpoint, options, ranks, shard_of, sampling), peers, workload)

    hardware = device_name(options.device)
    facts = {"model": model, "hardware": hardware, "ranks": ranks, "shard_of": shard_of}
    lines = [f"{model} on {ranks} x {hardware}, {options.dtype}, {options.mode}"]
    if shard_of > 1:
        lines.append(f"one rank of {shard_of} alone: its collectives are left out")
    step_bytes, bandwidth = comparison.bytes_per_step, comparison.bytes_per_second
    lines.append(
        f"batch {batch}, context {context} to {context + new_tokens}: a step reads "
        f"{step_bytes / 1e9:.2f} GB, which at the measured {bandwidth / 1e9:.0f} GB/s takes "
        f"{step_bytes / bandwidth * 1e3:.3f} ms\n"
    )
    lines.append(
        f"{'':16}{'step ms':>9}{'tokens/s':>10}{'of limit':>10}"
        f"{'prefill ms':>12}{'tokens/s with it':>18}"
    )
    for row in comparison.results:
        lines.append(
            f"{row.name:16}{row.step_ms:9.3f}{row.tokens_per_second:10.1f}"
            f"{row.bandwidth_share:10.0%}{row.prefill_ms:12.2f}"
            f"{row.tokens_per_second_with_prefill:18.1f}"
        )
    fields = {**facts, **asdict(options), **asdict(workload), **asdict(comparison)}
    deliver("\n".join(lines), (json, lambda: json_text(fields)))
