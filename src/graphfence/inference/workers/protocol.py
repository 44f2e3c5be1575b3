"""What an engine asks of its ranks, wherever they run."""

from typing import Protocol

from graphfence.inference.runtime.runner import Result
from graphfence.inference.scheduling.plan import Plan


class Workers(Protocol):
    # Of the cache's page tables. Its size counts the pages that there are for each.
    windows: tuple[int, ...]

    def grow(self, pages: int, least: int = 0) -> int:
        """Grows the cache to `pages`, or as far as every rank can, and returns that size.

        If that is under `least`, the cache stays as it is.
        """

    def launch(self, plan: Plan) -> None: ...

    def collect(self) -> Result:
        """Waits for the oldest launch that is not yet collected."""

    def forget(self) -> None:
        """The launches so far will not be collected."""

    def warm_up(self) -> None: ...

    def check(self) -> None:
        """Raises if a rank has died."""

    def close(self) -> None: ...
