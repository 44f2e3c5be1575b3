"""`graphfence check --model --dry-run`: our decoder's shards with no weights, and their plan."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from graphfence.checker.analysis.outcome import Report
from graphfence.checker.analysis.phrases import counted
from graphfence.checker.runs.dry_run import dry_run
from graphfence.compat.dispatch import DispatchMode
from graphfence.compat.fake import fake_rank
from graphfence.distributed.group import Group
from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.checkpoints.seeded.weights import SeededWeights
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.kernels.reference import reference
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.models.spec import Layer, Spec
from graphfence.inference.runtime.build import make_runner
from graphfence.inference.runtime.options import Options
from graphfence.inference.runtime.runner import Runner
from graphfence.inference.scheduling.plan import Plan
from graphfence.inference.scheduling.request import Request, Sampling
from graphfence.inference.scheduling.scheduler import Scheduler
from graphfence.tables import table

_GREEDY = Request((0, 0, 0), 2)
# A cut gathers the logits, and log-probabilities gather each rank's best.
_WITH_EVERYTHING = Request((0, 0, 0), 1, Sampling(1.0, 2, repetition_penalty=2.0), logprobs=0)
_PAGES = 2
# So that each kind of layer follows itself, and has another to reuse buffers from.
_LAYERS_OF_A_KIND = 2


def check_dry(checkpoint: Checkpoint, ranks: int, options: Options) -> Report:
    spec, dtype = checkpoint.spec, options.torch_dtype
    plan = _plan(checkpoint, ranks, dtype)
    if ranks == 1:
        raise InputError("one rank has no collective to check: use --ranks 2 or more")
    short = _shortened(spec)
    program = partial(_generate, short, dtype)
    compiled = partial(program, "compile") if options.mode == "compile" else None
    report = dry_run(partial(program, "eager"), compiled, ranks)

    trusted = report.coverage.trusted
    if (ran := len(short.layers)) < (layers := len(spec.layers)):
        trusted += (f"{layers - ran} of the {layers} layers repeat the {ran} that ran",)
    title = f"{checkpoint.name} in {options.dtype} on {counted(ranks, 'rank')}"
    return replace(
        report,
        coverage=replace(report.coverage, trusted=trusted),
        notes=(title, plan, _traffic(spec, ranks, dtype), *report.notes),
    )


def _shortened(spec: Spec) -> Spec:
    owners = {each.mixer.state_of_layer for each in spec.layers}
    kept: dict[int, Layer] = {}
    for index, layer in enumerate(spec.layers):
        if index in owners or spec.layers[:index].count(layer) < _LAYERS_OF_A_KIND:
            if (owner := layer.mixer.state_of_layer) is not None:
                mixer = replace(layer.mixer, state_of_layer=list(kept).index(owner))
                layer = replace(layer, mixer=mixer)
            kept[index] = layer
    if embedding := spec.per_layer_embedding:
        embedding = replace(embedding, layers=len(kept))
    return replace(spec, layers=tuple(kept.values()), per_layer_embedding=embedding)


def _runner(spec: Spec, dtype: torch.dtype, mode: str) -> Runner:
    decoder = Decoder(spec, Group.of(None), reference, torch.device("cpu"), dtype)
    runner = make_runner(decoder, mode)
    runner.grow(_PAGES)
    return runner


def _plans(runner: Runner, request: Request) -> Iterator[Plan]:
    """Fake tensors have no tokens to confirm, and a plan needs none."""
    per_state = runner.cache.layout.pages_per_state
    scheduler: Scheduler[int] = Scheduler(PAGE_TOKENS, _PAGES, pages_per_state=per_state)
    scheduler.add(0, request)
    while step := scheduler.plan():
        yield step.plan


def _generate(spec: Spec, dtype: torch.dtype, mode: str) -> None:
    with closing(_runner(spec, dtype, mode)) as runner:
        for plan in (*_plans(runner, _GREEDY), *_plans(runner, _WITH_EVERYTHING)):
            runner.launch(plan)


def _plan(checkpoint: Checkpoint, ranks: int, dtype: torch.dtype) -> str:
    spec, layout = checkpoint.spec, checkpoint.quantization and checkpoint.quantization.layout
    # In any other layout, only the weights themselves say which matrices are quantized.
    held = Weights(spec, SeededWeights(), repack=layout if layout == "mxfp4" else None)
    rows = []
    for shard in spec.shards(ranks):
        parts = {
            name: part for each in spec.sublayers for name, part in each.sharding(shard).items()
        }
        parts["vocabulary"] = shard.vocabulary
        weights = _size(held.bytes_held(shard, dtype))
        cache = f"{_size(spec.entry_bytes(shard, dtype, paged=True))} a token"
        if state := spec.entry_bytes(shard, dtype, paged=False):
            cache += f", {_size(state)} a sequence"
        rows.append([str(shard.rank), *map(_span, parts.values()), weights, cache])
    rows.insert(0, ["rank", *parts, "weights", "cache"])
    if layout and not held.repack:
        return f"{table(rows)}\nweights are counted as if unquantized: in {layout} they take less"
    return table(rows)


class _Traffic(DispatchMode):
    """Counts the collectives of each kind, and the bytes of their results."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        namespace, _, name = op.name().removesuffix("_").partition("::")
        if namespace == "_c10d_functional" and name != "wait_tensor":
            self.launches[name] += 1
            self.bytes[name] += result.nbytes
        return result


def _traffic(spec: Spec, ranks: int, dtype: torch.dtype) -> str:
    """Counted in a decode step of all the layers."""
    with fake_rank(0, ranks), closing(_runner(spec, dtype, "eager")) as runner:
        prefill, decode = _plans(runner, _GREEDY)
        runner.launch(prefill)
        with _Traffic() as traffic:
            runner.launch(decode)
    kinds = (
        f"{count} {name} ({_size(traffic.bytes[name])})" for name, count in traffic.launches.items()
    )
    return f"collectives for each greedy token, with the bytes that a rank gets: {', '.join(kinds)}"


def _span(part: range) -> str:
    return f"{part[0]}-{part[-1]}" if len(part) > 1 else str(part[0])


def _size(count: int) -> str:
    power = min(3, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.{1 if power else 0}f} {('B', 'kB', 'MB', 'GB')[power]}"
