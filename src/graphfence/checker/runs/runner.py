"""One rank of `graphfence check`. Its arguments are PREFIX SETTINGS (SCRIPT | -m MODULE) ...

The program runs as `__main__`, as Python would run it. The taps go in when it imports torch, so
that what it sets in the environment before then has its usual effect.
"""

import atexit
import os
import runpy
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from graphfence.checker.runs.channel import Outbox
from graphfence.checker.runs.settings import SETTINGS, Settings
from graphfence.checker.tracing.importing import when_imported
from graphfence.launch.rank import job_store, share_gpus, supervised

if TYPE_CHECKING:
    from graphfence.checker.runs.observer import Observer


class _Rank:
    def __init__(self, prefix: str, settings: Settings) -> None:
        self._settings = settings
        self._prefix, self._rank, self._pid = prefix, int(os.environ["RANK"]), os.getpid()
        # The program may set these to a place of its own.
        self.address = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
        self._observer: Observer | None = None
        self.error = ""

    def start(self) -> None:
        from graphfence.checker.runs.observer import Observer
        from graphfence.checker.runs.own_launch import guard_own_launch

        share_gpus()
        self._observer = Observer(self._rank, self._outbox(), self._settings)
        guard_own_launch(int(self.address["MASTER_PORT"]))

    def end(self) -> None:
        if self._observer is not None and os.getpid() == self._pid:
            self._observer.end(self.error)

    def _outbox(self) -> Outbox:
        from torch.distributed import PrefixStore

        programs = {name: os.environ[name] for name in self.address}
        os.environ.update(self.address)
        store = job_store()
        os.environ.update(programs)
        return Outbox(PrefixStore(self._prefix, store), self._rank)


def _run(program: Sequence[str]) -> dict[str, object]:
    if program[0] == "-m":
        sys.argv[:] = program[1:]
        return runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    sys.argv[:] = program
    sys.path[0] = os.path.dirname(os.path.realpath(program[0]))
    return runpy.run_path(os.path.abspath(program[0]), run_name="__main__")


def main() -> dict[str, object]:
    rank, leave = _Rank(sys.argv[1], SETTINGS.loads(sys.argv[2])), os._exit

    def exit_at_once(code: int) -> NoReturn:
        rank.error = rank.error or (f"exit code {code}" if code else "")
        try:
            rank.end()
        finally:
            leave(code)

    os._exit = exit_at_once  # type: ignore[assignment]
    # Registered first, so it runs last: after the program's threads and its own exit handlers.
    atexit.register(rank.end)
    with supervised(), when_imported("torch", rank.start):
        try:
            return _run(sys.argv[3:])
        except SystemExit as request:
            rank.error = f"exit code {request.code}" if request.code else ""
            raise
        except BaseException as error:
            rank.error = type(error).__name__
            os.environ.update(rank.address)
            raise


if __name__ == "__main__":
    # The program's globals live until the interpreter shuts down, as they would without us.
    _globals = main()
