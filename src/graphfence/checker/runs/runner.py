"""One rank of `graphfence check`. Its arguments are PREFIX FOLDER (SCRIPT | -m MODULE) ...

The program runs as `__main__`, as Python would run it. The taps go in when it imports torch, so
that what it sets in the environment before then has its usual effect.
"""

import multiprocessing.util
import os
import subprocess
import sys
from typing import TYPE_CHECKING

from graphfence.checker.runs.boot import graphfence_startup as boot
from graphfence.checker.runs.channel import Outbox
from graphfence.checker.runs.folder import Folder
from graphfence.checker.runs.settings import SETTINGS
from graphfence.checker.runs.which_test import PYTEST_VARIABLE
from graphfence.distributed.launch.exiting import before_exit
from graphfence.distributed.launch.importing import when_imported
from graphfence.distributed.launch.program import run_program
from graphfence.distributed.launch.rank import job_store, lasting_imports, share_gpus, supervised

if TYPE_CHECKING:
    from graphfence.checker.runs.process import Process


class _Rank:
    def __init__(self, prefix: str, folder: str) -> None:
        self._prefix, self._folder = prefix, folder
        self._rank, self._pid = int(os.environ["RANK"]), os.getpid()
        # The program may set these to a place of its own.
        self.address = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
        self._process: Process | None = None
        self.error = ""

    def start(self) -> None:
        with lasting_imports():
            from graphfence.checker.runs.process import Process, follow
            from graphfence.distributed.launch.own_launch import refuse_own_ranks, serve_own_ports

        if os.getpid() != self._pid:
            # The program forked first, and the fork imports torch.
            follow(self._folder, boot.announce(self._folder, "started"))
            return
        share_gpus()
        settings, port = SETTINGS.loads(Folder(self._folder).get("settings"))
        self._process = Process(self._folder, self._outbox(), settings, own=None)
        serve_own_ports(int(self.address["MASTER_PORT"]))
        if port:
            refuse_own_ranks()

    def end(self, error: str) -> None:
        if self._process is not None:
            self._process.error = self.error or error
            self._process.end()

    def _outbox(self) -> Outbox:
        from torch.distributed import PrefixStore

        programs = {name: os.environ[name] for name in self.address}
        os.environ.update(self.address)
        store = job_store()
        os.environ.update(programs)
        return Outbox(PrefixStore(self._prefix, store), self._rank)


def _pass_on(folder: str) -> None:
    """Makes the processes that the program starts part of this check."""
    # These would belong to an outer test or check, which has started this one.
    for name in (PYTEST_VARIABLE, boot.TESTS_VARIABLE, boot.FOLDER_VARIABLE):
        os.environ.pop(name, None)
    os.environ.update(boot.inherited(os.environ, folder))
    for starter in (subprocess, multiprocessing.util):
        boot.pass_on(starter, folder)


def main() -> dict[str, object]:
    prefix, folder, *program = sys.argv[1:]
    rank = _Rank(prefix, folder)
    _pass_on(folder)
    # Registered first, so it runs last: after the program's threads and its own exit handlers.
    before_exit(rank.end)
    with supervised(), when_imported("torch", rank.start):
        try:
            return run_program(program)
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
