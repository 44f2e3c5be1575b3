"""Rotary position embeddings (RoPE), as a table with a row for each position."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, slots=True)
class Rope:
    """With fewer `frequencies` than a head has pairs, the other pairs are not rotated."""

    head_dim: int
    # For each pair of a head's elements, the angle by which it turns from one token to the next.
    frequencies: tuple[float, ...] = field(default=(), repr=False)
    # A factor on the rotated pairs, as YaRN has.
    scale: float = 1.0
    # In longrope, all the tokens of a sequence that is longer than `switch` use other frequencies.
    switch: int = 0
    long_frequencies: tuple[float, ...] = field(default=(), repr=False)

    def table(self, positions: int, device: torch.device) -> Tensor:
        """float32 [positions, head_dim]: each position's cosines, and then its sines.

        With a `switch`, that many rows for short sequences come before those for long ones.
        """
        if not self.switch:
            return self._rows(self.frequencies, positions, device)
        short = self._rows(self.frequencies, self.switch, device)
        return torch.cat([short, self._rows(self.long_frequencies, positions, device)])

    def _rows(self, per_pair: tuple[float, ...], positions: int, device: torch.device) -> Tensor:
        frequencies = torch.tensor(per_pair, dtype=torch.float32, device=device)
        angles = torch.arange(positions, device=device)[:, None] * frequencies
        unrotated = (0, self.head_dim // 2 - len(frequencies))
        cos, sin = angles.cos() * self.scale, angles.sin() * self.scale
        return torch.cat([F.pad(cos, unrotated, value=1.0), F.pad(sin, unrotated)], dim=1)

    def row_order(self, rows: range) -> list[range]:
        """The order in which to load these `rows` of a query or key projection.

        The ops pair each element with the one half a head further on, but partial RoPE pairs
        elements within the rotated part. Reordering queries and keys alike mends that, and leaves
        their dot products as they were.
        """
        pairs, size = len(self.frequencies), self.head_dim
        if pairs in (0, size // 2):
            return [rows]
        middle = pairs + size // 2
        parts = ((0, pairs), (2 * pairs, middle), (pairs, 2 * pairs), (middle, size))
        return [range(head + start, head + stop) for head in rows[::size] for start, stop in parts]
