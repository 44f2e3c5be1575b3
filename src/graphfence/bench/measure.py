"""Times contenders by the wall clock, one after the other, against the memory-bandwidth limit."""

import gc
import logging
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from graphfence.bench.bandwidth import read_bandwidth
from graphfence.bench.contenders import OURS, Generate, Setup, contender
from graphfence.errors import InputError
from graphfence.inference.engine.job import alone
from graphfence.inference.engine.request import MAX_BATCH, make_request

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Workload:
    batch: int
    context: int
    new_tokens: int
    repeats: int


@dataclass(frozen=True, slots=True)
class Result:
    """Medians. A step is a whole call less a call for one token, over the steps between them."""

    name: str
    prefill_ms: float
    step_ms: float
    tokens_per_second: float
    tokens_per_second_with_prefill: float
    bandwidth_share: float


@dataclass(frozen=True, slots=True)
class Comparison:
    """The bytes are those of the largest shard: its weights, and its cache at the mean context."""

    bytes_per_step: int
    bytes_per_second: float
    results: list[Result]


def compare(setup: Setup, peers: Sequence[str], workload: Workload) -> Comparison:
    spec = setup.checkpoint.spec
    if setup.ranks > 1 and setup.shard_of > 1:
        raise InputError("--shard-of times one rank alone: leave out either it or --ranks")
    if workload.batch > MAX_BATCH:
        raise InputError(f"a batch of {workload.batch}, but a batch holds 1 to {MAX_BATCH}")
    if workload.context + workload.new_tokens > spec.context:
        raise InputError(
            f"{workload.context} + {workload.new_tokens} new tokens, but this model's context is "
            f"{spec.context}: lower --context or --new-tokens"
        )
    make_request(setup.checkpoint, None, [[0]], max_new_tokens=1, **setup.sampling)
    shard = spec.shards(setup.ranks * setup.shard_of)[0]
    contenders = {name: contender(name, setup) for name in (OURS, *peers)}

    cached = spec.cache_per_step(shard, workload.context + workload.new_tokens // 2)
    elements = spec.weights_per_step(shard) + workload.batch * cached
    step_bytes = elements * setup.options.torch_dtype.itemsize
    bandwidth = read_bandwidth(alone(setup.options).device)
    draw = random.Random(0)
    prompts = [
        draw.choices(range(spec.vocabulary), k=workload.context) for _ in range(workload.batch)
    ]
    results = []
    for name in list(contenders):
        log.info("timing %s", name)
        with contenders.pop(name) as generate:
            whole = _median_seconds(generate, prompts, workload.new_tokens, workload.repeats)
            prefill = _median_seconds(generate, prompts, 1, workload.repeats)
        del generate
        gc.collect()
        torch.cuda.empty_cache()
        step = (whole - prefill) / (workload.new_tokens - 1)
        rates = workload.batch / step, workload.batch * workload.new_tokens / whole
        results.append(
            Result(name, prefill * 1e3, step * 1e3, *rates, step_bytes / bandwidth / step)
        )
    return Comparison(step_bytes, bandwidth, results)


def _median_seconds(
    generate: Generate, prompts: list[list[int]], count: int, repeats: int
) -> float:
    """After one call that compiles."""
    seconds = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        generate(prompts, count)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])
