"""The ranks that share a model, and their collectives: native functional ones, waited at once."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from graphfence.compat.collectives import functional


@dataclass(frozen=True, slots=True)
class Group:
    """With no `name` there are no peers: one rank, or one shard run alone to be timed."""

    rank: int = 0
    size: int = 1
    name: str | None = None

    @classmethod
    def of(cls, group: "Self | dist.ProcessGroup | None") -> Self:
        """By default the default process group, or one rank where there is none."""
        if isinstance(group, cls):
            return group
        if group is None and not dist.is_initialized():
            return cls()
        process_group = group or dist.group.WORLD
        assert isinstance(process_group, dist.ProcessGroup)
        size = process_group.size()
        return cls(process_group.rank(), size, process_group.group_name if size > 1 else None)

    def sum(self, x: Tensor) -> Tensor:
        if self.name is None:
            return x
        return functional.wait_tensor(functional.all_reduce(x.contiguous(), "sum", self.name))

    def sum_(self, x: Tensor) -> Tensor:
        """`sum`, which may overwrite a contiguous `x`. Inductor finds that saving by itself."""
        if self.name is None or torch.compiler.is_compiling():
            return self.sum(x)
        return functional.wait_tensor(functional.all_reduce_(x, "sum", self.name))

    def stack(self, x: Tensor) -> Tensor:
        """Every rank's `x`, along a new first dimension."""
        if self.name is None:
            return x[None]
        gathered = functional.all_gather_into_tensor(x.contiguous()[None], self.size, self.name)
        return functional.wait_tensor(gathered)

    def concatenate(self, x: Tensor, widths: tuple[int, ...]) -> Tensor:
        """Joins last dimensions of unequal `widths`. The padding that evens them does not stay."""
        if self.name is None:
            return x
        padded = self.stack(torch.nn.functional.pad(x, (0, max(widths) - x.shape[-1])))
        return torch.cat([padded[rank, ..., :width] for rank, width in enumerate(widths)], dim=-1)
