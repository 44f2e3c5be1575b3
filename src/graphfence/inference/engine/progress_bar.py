"""How many of a call's prompts have ended, shown on a terminal."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from graphfence.distributed.launch.rank import is_first_rank


@contextmanager
def progress_bar(total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives the function that counts so many more."""
    # Bars of several threads or ranks would overwrite one another.
    alone = is_first_rank() and threading.current_thread() is threading.main_thread()
    if total < 2 or not alone or sys.stderr is None or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        # Drawing holds the GIL, which the thread that feeds the GPU needs.
        refresh_per_second=2,
    ) as bar:
        task = bar.add_task("", total=total, completed=done)
        yield lambda count: bar.advance(task, count)
