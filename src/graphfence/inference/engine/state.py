"""The tensors that a step reads and writes, at addresses that stay put for captured graphs."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from graphfence.inference.engine.memory import require_memory
from graphfence.inference.models.decoder import Cache, Decoder

MIN_CAPACITY = 256


@dataclass(frozen=True, slots=True, eq=False)
class State:
    """One batch size and cache capacity."""

    cache: Cache
    # int64 [batch, 1]: the last token chosen, which the next decode step takes in.
    tokens: Tensor
    # int64 [batch]
    positions: Tensor
    # float32 (temperature, top-k, top-p), and int64 [1]
    settings: Tensor
    seed: Tensor
    # int64 [batch, tokens] for each length of a prefill chunk
    chunks: dict[int, Tensor] = field(default_factory=dict)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def capacity_for(tokens: int) -> int:
    """Rounded up to one of four sizes per doubling: few shapes, and at most a quarter unused."""
    step = max(MIN_CAPACITY, power_of_two(tokens) // 8)
    return -(-tokens // step) * step


class States:
    """Hands out a `State` for each shape. All are views of one cache, which only grows.

    `on_growth` is called before the memory moves, to drop the graphs that point into it.
    """

    def __init__(self, decoder: Decoder, on_growth: Callable[[], None]) -> None:
        self._decoder, self._on_growth = decoder, on_growth
        self._states: dict[tuple[int, int], State] = {}
        self._memory: list[Tensor] = []
        self._rotation = torch.empty(0)
        self._tokens = 0

    def get(self, batch: int, capacity: int) -> State:
        if batch * capacity > self._tokens or capacity > len(self._rotation):
            self._grow(max(batch * capacity, self._tokens), max(capacity, len(self._rotation)))
        if (batch, capacity) not in self._states:
            self._states[batch, capacity] = self._new_state(batch, capacity)
        return self._states[batch, capacity]

    def _grow(self, tokens: int, capacity: int) -> None:
        decoder, spec = self._decoder, self._decoder.spec
        # The storage's device, which for the fake tensors of a dry run is none that could fill.
        device = decoder.gain.untyped_storage().device
        require_memory(spec, decoder.group.size, device, decoder.dtype, tokens)
        self._on_growth()
        self._states, self._memory, self._tokens = {}, [], 0
        elements = tokens * len(decoder.shard.kv) * spec.head_width
        self._memory = [decoder.gain.new_zeros(elements) for _ in range(2 * spec.layers)]
        frequencies = torch.tensor(spec.frequencies, dtype=torch.float32, device=decoder.device)
        angles = torch.arange(capacity, device=decoder.device)[:, None] * frequencies
        self._rotation = torch.cat([angles.cos(), angles.sin()], dim=1) * spec.rope_scale
        self._tokens = tokens

    def _new_state(self, batch: int, capacity: int) -> State:
        decoder, spec = self._decoder, self._decoder.spec
        shape = (batch, len(decoder.shard.kv), capacity, spec.head_width)
        views = [_prefix(memory, shape) for memory in self._memory]
        rotation = _prefix(self._rotation, (capacity, spec.head_width))
        return State(
            Cache(views[::2], views[1::2], rotation),
            tokens=rotation.new_zeros((batch, 1), dtype=torch.int64),
            positions=rotation.new_zeros(batch, dtype=torch.int64),
            settings=rotation.new_ones(3),
            seed=rotation.new_zeros(1, dtype=torch.int64),
        )


def _prefix(memory: Tensor, shape: tuple[int, ...]) -> Tensor:
    # Detached, or torch.compile would also guard on the shape of the base.
    return memory.view(-1)[: torch.Size(shape).numel()].view(shape).detach()
