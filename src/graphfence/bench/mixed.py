"""Times many requests of mixed lengths, from the first prompt to the last token."""

import random
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from graphfence.bench.bandwidth import product_rate, read_bandwidth
from graphfence.bench.contenders import Setup, in_turn, weight_bytes
from graphfence.errors import InputError
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.kernels.batch import SMALL_BATCH
from graphfence.inference.kernels.linear.formats import converts_fp8
from graphfence.inference.runtime.job import alone


@dataclass(frozen=True, slots=True)
class MixedLoad:
    """Prompts and outputs each have a length that is uniform from `shortest` to `longest`."""

    requests: int = 512
    shortest: int = 100
    longest: int = 1024

    def draw(self, vocabulary: int, seed: int = 0) -> tuple[list[list[int]], list[int]]:
        """Prompts of fresh tokens, and how many new tokens each is to get."""
        draw = random.Random(seed)
        lengths = [draw.randint(self.shortest, self.longest) for _ in range(2 * self.requests)]
        return [draw.choices(range(vocabulary), k=n) for n in lengths[::2]], lengths[1::2]

    def draining(self, vocabulary: int) -> tuple[list[list[int]], list[int]]:
        """A warm-up whose requests finish one by one, so that every batch size gets compiled."""
        count = min(self.requests, 4 * SMALL_BATCH)
        prompts, _ = MixedLoad(count, self.shortest, self.shortest).draw(vocabulary, seed=1)
        return prompts, [min(1 + index**2 // count, self.longest) for index in range(count)]


@dataclass(frozen=True, slots=True)
class MixedResult:
    name: str
    seconds: float
    tokens_per_second: float
    limit_share: float


@dataclass(frozen=True, slots=True)
class MixedComparison:
    prompt_tokens: int
    output_tokens: int
    bytes_per_second: float
    operations_per_second: float
    limit_tokens_per_second: float
    results: list[MixedResult]


def compare_mixed(setup: Setup, peers: Sequence[str], load: MixedLoad) -> MixedComparison:
    spec = setup.checkpoint.spec
    if 2 * load.longest > spec.context:
        raise InputError(
            f"{load.longest} + {load.longest} new tokens, but this model's context is "
            f"{spec.context}: lower --lengths"
        )
    contenders, device = in_turn(setup, peers), alone(setup.options).device
    prompts, counts = load.draw(spec.vocabulary)
    stated = setup.checkpoint.quantization
    in_fp8 = stated is not None and stated.rounds_inputs and converts_fp8(device)
    dtype = torch.float8_e4m3fn if in_fp8 else setup.options.torch_dtype
    rates = read_bandwidth(device), product_rate(device, dtype)
    least = _least_seconds(setup, list(map(len, prompts)), counts, *rates)
    results = []
    for name, generate in contenders:
        generate(*load.draining(spec.vocabulary))
        began = time.perf_counter()
        generate(prompts, counts)
        seconds = time.perf_counter() - began
        del generate
        results.append(MixedResult(name, seconds, sum(counts) / seconds, least / seconds))
    totals = sum(map(len, prompts)), sum(counts)
    return MixedComparison(*totals, *rates, sum(counts) / least, results)


def _least_seconds(
    setup: Setup, prompts: list[int], counts: list[int], bandwidth: float, operations: float
) -> float:
    """A lower bound on the time: reading the KV cache, prefilling, and decoding.

    Decoding multiplies each new token, and reads the weights for each step of the longest output.
    Of the experts, a step reads those that its tokens would choose at random.
    """
    spec, dtype = setup.checkpoint.spec, setup.options.torch_dtype
    shard = spec.shards(setup.ranks * setup.shard_of)[0]
    weights, head = spec.weights_per_step(shard), len(shard.vocabulary) * spec.hidden_size
    cache = sum(
        (count - 1) * spec.cache_bytes(shard, dtype, prompt + count // 2)
        for prompt, count in zip(prompts, counts, strict=True)
    )
    prefill = 2 * (weights - head) * sum(prompts) / operations
    found = find_weights(setup.checkpoint)
    single = weight_bytes(setup, found, 1)
    read = float(max(counts) * single)
    if (experts := spec.experts) is not None:
        # Each further token of a step leaves this share of the remaining experts unread.
        unread = 1 - experts.chosen / experts.count
        remaining = weight_bytes(setup, found, sys.maxsize) - single
        ordered = np.sort(counts)
        running = len(counts) - np.searchsorted(ordered, np.arange(max(counts)), side="right")
        read += remaining * float((1 - unread ** (running - 1)).sum())
    decode = max(2 * sum(counts) * weights / operations, read / bandwidth)
    return cache / bandwidth + prefill + decode
