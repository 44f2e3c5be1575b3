"""One followed process, and one job of such processes, as the command sees them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from graphfence.checker.analysis.calls import Captured, Ended, Left
from graphfence.checker.runs.channel import Inbox, Message
from graphfence.checker.runs.folder import Folder
from graphfence.checker.runs.settings import Settings
from graphfence.checker.runs.watcher import Watcher

_GENERATION = re.compile(r"^([^@]*)@(\d+)")
# More than the ranks of one host send before the last of them has joined.
_BACKLOG = 20_000


class Member:
    """A followed process. Its `kind` is `started`, `forked`, or `helper` for PyTorch's workers."""

    def __init__(self, path: Path) -> None:
        pid, _, self.kind = path.name.split("-")
        self.path, self.pid, self.inbox = path, int(pid), Inbox(Folder(str(path)), 1)
        self.process: psutil.Process | None = None
        with suppress(psutil.Error):
            # From another PID namespace, the number may be that of an older, unrelated process.
            process = psutil.Process(self.pid)
            if process.create_time() >= psutil.Process().create_time():
                self.process = process
        self.job: Job | None = None
        self.rank, self.test = 0, ""
        self.ended: Ended | None = None
        self.has_left = False
        self._generations: dict[str, int] = {}

    def join(self, job: "Job | None", rank: int) -> None:
        self.leave(Ended())
        self.job, self.rank, self.has_left, self._generations = job, rank, False, {}
        if job is not None:
            job.members[rank] = self

    def leave(self, ended: Ended) -> None:
        self.tell(ended)
        self.job = None

    def tell(self, record: Message) -> None:
        if self.job is not None:
            self.has_left |= isinstance(record, Left) and record.group.startswith("0@")
            self.job.add(self.rank, self._in_this_job(record))

    def _in_this_job(self, record: Any) -> Any:
        """Renumbers a group's generations from the job's start, as its ranks may differ in age."""
        if isinstance(record, Captured):
            return record._replace(calls=tuple(map(self._in_this_job, record.calls)))
        if match := _GENERATION.match(getattr(record, "group", "")):
            name, count = match[1], int(match[2])
            count -= self._generations.setdefault(name, count)
            return record._replace(group=f"{name}@{count}{record.group[match.end() :]}")
        return record


class Job:
    """The ranks of one default group. They are compared once all of them are there."""

    def __init__(self, ranks: int, settings: Settings) -> None:
        self.ranks = ranks
        self.members: dict[int, Member] = {}
        self.watcher = Watcher(self, settings)
        self.is_stopped = False
        self.has_launched = False
        # How ranks have failed, each with whether that leaves the run with no verdict.
        self.failures: dict[str, bool] = {}
        self._unread: list[tuple[int, Message]] = []
        self._overflowed = False

    @property
    def is_whole(self) -> bool:
        return len(self.members) == self.ranks and not self._overflowed

    @property
    def running(self) -> list[Member]:
        return [member for member in self.members.values() if member.job is self]

    def add(self, rank: int, record: Message) -> None:
        self.has_launched |= hasattr(record, "form")
        self._overflowed |= not self.is_whole and len(self._unread) > _BACKLOG
        if not self._overflowed:
            self._unread.append((rank, record))

    def poll(self) -> Iterator[tuple[int, Message]]:
        unread, self._unread = self._unread, []
        return iter(unread)
