"""The processes below a command, as the operating system shows them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from graphfence.checker.runs.waiting import within


class Descendants:
    """Some root processes and all below them. A process stays known after its parent has gone."""

    def __init__(self) -> None:
        self.known: set[psutil.Process] = set()
        self._pids: set[int] = set()

    def adopt(self, roots: Collection[int]) -> None:
        for pid in roots:
            with suppress(psutil.Error):
                self.known.add(psutil.Process(pid))

    def refresh(self) -> None:
        children = defaultdict(list)
        # A host may have thousands of processes, so each is looked at once.
        before, self._pids = self._pids, set(psutil.pids())
        for pid in self._pids - before:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                children[process.ppid()].append(process)
        self.known = set(filter(is_alive, self.known))
        parents = [process.pid for process in self.known]
        while parents:
            below = children.pop(parents.pop(), [])
            self.known.update(below)
            parents += [process.pid for process in below]


def is_alive(process: psutil.Process | None) -> bool:
    try:
        return bool(process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def has_torch(process: psutil.Process) -> bool:
    """Whether the process has loaded PyTorch. Only Linux shows this."""
    try:
        return b"libtorch_python" in Path(f"/proc/{process.pid}/maps").read_bytes()
    except OSError:
        return False


def command_of(process: psutil.Process | None) -> str:
    with suppress(psutil.Error):
        if process is not None and (words := process.cmdline()):
            return " ".join(" ".join([Path(words[0]).name, *words[1:]]).split())[:120]
    return "a process"


def end(processes: Iterable[psutil.Process], grace: float) -> None:
    """Sends SIGTERM, and then SIGKILL to the processes that are left after `grace` seconds."""
    left = list(processes)
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for process in left:
            with suppress(psutil.Error):
                stop(process)
        within(grace, lambda: not any(map(is_alive, left)))
