"""The commands with which a trainer replaces the weights, and borrows the device.

A server never gives them, so they are not among the `COMMANDS` that travel as JSON.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from graphfence.inference.workers.commands import Command

if TYPE_CHECKING:
    from graphfence.inference.workers.local import Local


@dataclass(frozen=True)
class BeginUpdate(Command[None]):
    """Waits until no step reads the weights any more."""

    def run(self, local: "Local") -> None:
        local.model.synchronize()


@dataclass(frozen=True)
class WriteRows(Command[None]):
    """Gives new values to the rows of the tensor `name` from row `first` on."""

    name: str
    first: int
    rows: Tensor
    has_answer = False

    def run(self, local: "Local") -> None:
        local.model.write(self.name, self.first, self.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickle would hold the view's whole storage, and would load onto the sender's GPU.
        rows = self.rows.to("cpu", copy=True, memory_format=torch.contiguous_format)
        return WriteRows, (self.name, self.first, rows)


@dataclass(frozen=True)
class FinishUpdate(Command[int]):
    """Waits for the writes, and answers with the cache's pages: 0 if it had to be released."""

    is_slow = True

    def run(self, local: "Local") -> int:
        local.model.finish_update()
        return local.model.runner.cache.pages


@dataclass(frozen=True)
class Sleep(Command[None]):
    is_slow = True

    def run(self, local: "Local") -> None:
        local.model.sleep()


@dataclass(frozen=True)
class Wake(Command[int | None]):
    """Answers with the cache's pages, or with None if a rank has no room and all sleep on."""

    is_slow = True

    def run(self, local: "Local") -> int | None:
        return local.model.runner.cache.pages if local.model.wake() else None
