"""Times one batch of equal prompts by the wall clock, against the memory-bandwidth limit."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from graphfence.bench.bandwidth import read_bandwidth
from graphfence.bench.contenders import Generate, Setup, in_turn, weight_bytes, weights_of
from graphfence.errors import InputError
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.runtime.job import alone
from graphfence.inference.scheduling.plan import SLOTS


@dataclass(frozen=True, slots=True)
class Workload:
    batch: int
    context: int
    new_tokens: int
    repeats: int


@dataclass(frozen=True, slots=True)
class Result:
    """Median times. A step is a whole call minus a one-token call, divided by the extra steps."""

    name: str
    prefill_ms: float
    step_ms: float
    tokens_per_second: float
    tokens_per_second_with_prefill: float
    bandwidth_share: float
    bytes_per_step: int


@dataclass(frozen=True, slots=True)
class Comparison:
    """The bytes are those of the largest shard: its weights, and its cache at the mean context.

    A peer whose weights are in another format has its own count in its result.
    """

    bytes_per_step: int
    bytes_per_second: float
    results: list[Result]


def compare(setup: Setup, peers: Sequence[str], workload: Workload) -> Comparison:
    spec = setup.checkpoint.spec
    if workload.batch > SLOTS:
        raise InputError(
            f"a batch of {workload.batch}, but a batch holds 1 to {SLOTS}: use --requests"
        )
    if workload.context + workload.new_tokens > spec.context:
        raise InputError(
            f"{workload.context} + {workload.new_tokens} new tokens, but this model's context is "
            f"{spec.context}: lower --context or --new-tokens"
        )
    rectangle = workload.batch, workload.context + workload.new_tokens
    contenders = in_turn(replace(setup, rectangle=rectangle), peers)
    shard = spec.shards(setup.ranks * setup.shard_of)[0]

    midway = workload.context + workload.new_tokens // 2
    cached = workload.batch * spec.cache_bytes(shard, setup.options.torch_dtype, midway)
    weights = find_weights(setup.checkpoint)
    ours = weight_bytes(setup, weights, workload.batch) + cached
    bandwidth = read_bandwidth(alone(setup.options).device)
    draw = random.Random(0)

    def prompts() -> list[list[int]]:
        """New prompts for every call, so that none is served from the prefix cache."""
        tokens = range(spec.vocabulary)
        return [draw.choices(tokens, k=workload.context) for _ in range(workload.batch)]

    results = []
    for name, generate in contenders:
        whole = _median_seconds(generate, prompts, workload.new_tokens, workload.repeats)
        prefill = _median_seconds(generate, prompts, 1, workload.repeats)
        del generate
        step = (whole - prefill) / (workload.new_tokens - 1)
        rates = workload.batch / step, workload.batch * workload.new_tokens / whole
        own = weights_of(name, weights)
        read = ours if own is weights else weight_bytes(setup, own, workload.batch) + cached
        results.append(
            Result(name, prefill * 1e3, step * 1e3, *rates, read / bandwidth / step, read)
        )
    return Comparison(ours, bandwidth, results)


def _median_seconds(
    generate: Generate, prompts: Callable[[], list[list[int]]], count: int, repeats: int
) -> float:
    """The median time of a call, after one untimed call that compiles."""
    seconds = []
    for _ in range(1 + repeats):
        batch = prompts()
        began = time.perf_counter()
        generate(batch, [count] * len(batch))
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[1:])
