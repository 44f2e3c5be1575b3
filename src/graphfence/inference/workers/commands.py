"""What an engine asks of its ranks, wherever they run.

To add a command, write a class here and list it in `COMMANDS`. Spawned ranks get commands as
pickles. Under torchrun, rank 0 posts them as JSON, so fields there must be plain data.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, Protocol, TypeVar

from graphfence.inference.runtime.page_layout import PageLayout
from graphfence.inference.runtime.runner import Result
from graphfence.inference.scheduling.plan import Plan

if TYPE_CHECKING:
    from graphfence.inference.workers.local import Local

Answer = TypeVar("Answer")


class Command(Generic[Answer]):
    """Ranks run commands in the order in which they were given. The answer is rank 0's."""

    # Whether the engine waits until rank 0 has run the command.
    has_answer: ClassVar[bool] = True
    # False for a command that only rank 0 runs, which therefore must use no collective.
    on_every_rank: ClassVar[bool] = True
    # Whether it may go as long without progress as loading and compiling may.
    is_slow: ClassVar[bool] = False

    def run(self, local: "Local") -> Answer:
        raise NotImplementedError


@dataclass(frozen=True)
class Grow(Command[int]):
    """Grows the KV cache to `pages`, or as far as every rank can, and answers with that size.

    If that size is under `least`, the cache stays as it is.
    """

    pages: int
    least: int = 0

    def run(self, local: "Local") -> int:
        return local.grow(self.pages, self.least)


@dataclass(frozen=True)
class Launch(Command[None]):
    """Starts a step, without waiting for the device."""

    plan: Plan
    has_answer = False

    def run(self, local: "Local") -> None:
        local.launch(self.plan)


@dataclass(frozen=True)
class Sample(Command[None]):
    """Gives a step that `awaits_masks` its masks, and starts its sampler."""

    masks: tuple[tuple[int, bytes], ...]
    has_answer = False

    def run(self, local: "Local") -> None:
        local.sample(self.masks)


@dataclass(frozen=True)
class Collect(Command[Result]):
    """Waits for the result of the oldest step that has not been collected."""

    on_every_rank = False

    def run(self, local: "Local") -> Result:
        return local.collect()


@dataclass(frozen=True)
class Forget(Command[None]):
    """Discards the results of the steps launched so far."""

    has_answer = False
    on_every_rank = False

    def run(self, local: "Local") -> None:
        local.forget()


@dataclass(frozen=True)
class WarmUp(Command[None]):
    """Compiles and captures every shape of step."""

    is_slow = True

    def run(self, local: "Local") -> None:
        local.warm_up()


COMMANDS = (Grow, Launch, Sample, Collect, Forget, WarmUp)


class Workers(Protocol):
    """The ranks of one model: `Local`, `Spawned` or `Leading`."""

    # The layout of the ranks' caches, which the scheduler's plans must suit.
    layout: PageLayout

    def run(self, command: Command[Answer]) -> Answer: ...

    def check(self) -> None:
        """Raises if a rank has died, frozen or got stuck."""

    def close(self) -> None: ...
