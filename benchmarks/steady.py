"""A runner in the middle of its work, for the scripts that time and profile one step."""

from dataclasses import replace

import torch

from graphfence.distributed.group import Group
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.quantized.config import REPACKINGS
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.runtime.build import load_decoder, make_runner
from graphfence.inference.runtime.job import alone
from graphfence.inference.runtime.options import resolve_options
from graphfence.inference.runtime.runner import Runner
from graphfence.inference.scheduling.plan import Admission, Chunk, Plan, SlotState
from graphfence.inference.scheduling.request import Sampling

# How many tokens each sequence can still take.
ROOM = 64


def random_runner(model: str, shards: int = 1, layers: int | None = None, **changes) -> Runner:
    """`model` may go on with a value of `--weights`, `fp8-activations`, `fp8-cache` and `exact`.

    Each comes after a plus sign, as in `random:8b+int4+exact`. It keeps the first `layers`, and one
    of each kind that is not among them.
    """
    name, *choices = model.split("+")
    checkpoint = open_checkpoint(
        name,
        weights=next((each for each in choices if each in REPACKINGS), None),
        activations="fp8" if "fp8-activations" in choices else "auto",
        kv_cache_dtype="fp8" if "fp8-cache" in choices else "auto",
    )
    weights = find_weights(checkpoint)
    kept = weights.spec.layers[:layers]
    others = dict.fromkeys(layer for layer in weights.spec.layers if layer not in kept)
    spec = replace(weights.spec, layers=(*kept, *others), tied=True, **changes)
    options = resolve_options("graph", "cuda", "bfloat16", exact="exact" in choices)
    place = replace(alone(options), group=Group(0, shards))
    return make_runner(load_decoder(replace(weights, spec=spec), options, place), "graph")


def spread(batch: int, context: int) -> list[int]:
    """Lengths around `context`, longest first. A large batch is as ragged as real ones are."""
    if batch <= 32:
        return [context] * batch
    return [context * (7 * batch - 6 * row) // (4 * batch) for row in range(batch)]


def seat(runner: Runner, contexts: list[int], chunks: list[tuple[int, int]] = ()) -> Plan:
    """Decodes at `contexts` and (position, count) chunks, on a cache of noise in shuffled pages."""
    lengths = [*contexts, *(position + count - 1 for position, count in chunks)]
    held = [(length + ROOM) // PAGE_TOKENS + 1 for length in lengths]
    cache, decoder = runner.cache, runner.decoder
    runner.grow(max(sum(held), cache.pages, len(lengths) * cache.layout.pages_per_state))
    declared = decoder.spec.states(decoder.shard, decoder.dtype)
    starts = torch.tensor([*contexts, *(position for position, _ in chunks)])
    for state, specs in zip(cache.states, declared, strict=True):
        for name, spec in specs.items():
            if spec.dtype.is_floating_point:
                state[name].copy_(torch.randn_like(state[name], dtype=torch.bfloat16))
        if "lengths" in state:
            # A sequence's recurrent state is in the entry with its slot's number.
            state["lengths"][1 : len(starts) + 1] = starts[:, None]
    free = (torch.randperm(sum(held)) + 1).tolist()
    return Plan(
        tuple(Admission(slot, length, Sampling()) for slot, length in enumerate(lengths, 1)),
        tuple((slot, i, free.pop()) for slot, count in enumerate(held, 1) for i in range(count)),
        tuple(range(1, len(contexts) + 1)),
        tuple(
            Chunk(slot, position, tuple(range(count)), True)
            for slot, (position, count) in enumerate(chunks, len(contexts) + 1)
        ),
        max(contexts, default=0) + ROOM // 2,
        states=tuple(SlotState(slot, slot, slot) for slot in range(1, len(lengths) + 1)),
    )
