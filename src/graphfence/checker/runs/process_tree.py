"""Follows the processes that a program starts, sorts them into jobs, and collects their reports."""

import math
import os
import shutil
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Self

from graphfence.checker.analysis.calls import Ended
from graphfence.checker.analysis.findings import Finding
from graphfence.checker.analysis.outcome import Coverage, Report
from graphfence.checker.analysis.phrases import counted, name_ranks
from graphfence.checker.runs import descendants
from graphfence.checker.runs.channel import Joined, Testing
from graphfence.checker.runs.descendants import command_of, has_torch, is_alive
from graphfence.checker.runs.ending import ANSWER_SECONDS, NO_ANSWER, positions
from graphfence.checker.runs.folder import Folder
from graphfence.checker.runs.member import Job, Member
from graphfence.checker.runs.settings import SETTINGS, Settings
from graphfence.checker.runs.waiting import Countdown, within
from graphfence.checker.runs.watcher import without_echo

# The time between scans for unchecked processes. Importing torch takes longer than two of them.
_SCAN_SECONDS = 0.3
_CLEAN_UP_SECONDS = 2.0


class ProcessTree:
    """The processes below a command. They report through files in `folder`."""

    def __init__(self, settings: Settings) -> None:
        self.folder = tempfile.mkdtemp(prefix="graphfence-")
        self._settings = settings
        self._processes = Path(self.folder, "processes")
        self._processes.mkdir()
        self.serves(0)
        self._checked: Collection[int] = ()
        self._members: dict[str, Member] = {}
        self._jobs: dict[str, Job] = {}
        self._sizes: list[int] = []
        self._parts: list[Report] = []
        self._across: list[Report] = []
        self._fatal: list[Finding] = []
        self._descendants = descendants.Descendants()
        self._suspects: set[object] = set()
        self._unseen: dict[str, None] = {}
        self._incomplete: dict[str, None] = {}
        self._scanned, self._lingering = -math.inf, Countdown(settings.waits.linger)
        self._stopping = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def serves(self, port: int) -> None:
        """Publishes the settings, with the port of the store that the command serves its ranks."""
        Folder(self.folder).set("settings", SETTINGS.dumps((self._settings, port)))

    def below(self, pids: Collection[int], checked: bool) -> None:
        """Adopts the processes that the command has started. They are `checked` if its ranks."""
        self._descendants.adopt(pids)
        self._checked = pids if checked else ()

    def poll(self) -> None:
        self._discover()
        for name, member in list(self._members.items()):
            alive = is_alive(member.process)
            while self._read(member) and not alive:
                pass
            if not alive:
                self._collect(self._members.pop(name))
        for name, job in list(self._jobs.items()):
            if job.is_whole and not self._stopping:
                self._watch_job(name, job)
        if time.monotonic() > self._scanned + _SCAN_SECONDS:
            self._scan()

    def has_settled(self) -> bool:
        """After the program's end: whether its processes have ended too, or have had their time."""
        if not self._lingering.has_started:
            self._lingering.start()
            self.poll()
        busy = (m for m in self._members.values() if not m.ended and (m.job or m.kind == "started"))
        return not any(busy) or self._lingering.is_over

    def location(self) -> list[str]:
        """Says where each rank is, or if there are none, each other process that uses PyTorch."""
        self.poll()
        live = [member for member in self._members.values() if not member.ended]
        asked = [m for m in live if m.job] or [m for m in live if m.kind == "started"]
        for member in asked:
            member.inbox.ask_where()
        within(
            ANSWER_SECONDS, lambda: all(m.inbox.where() or not is_alive(m.process) for m in asked)
        )
        where = {m: m.inbox.where().get(0, NO_ANSWER) for m in asked if is_alive(m.process)}
        lines = [f"{command_of(m.process)} was {words}" for m, words in where.items() if not m.job]
        for job in self._jobs.values():
            ranks = {member.rank: where[member] for member in job.running if member in where}
            lines += positions(ranks, _of(job.running[0]) if ranks else "")
        return lines

    def stop(self) -> None:
        """Ends every process that the program has started, without counting that as a failure."""
        self._stopping = True
        self.poll()
        for job in self._jobs.values():
            job.is_stopped = True
        self._descendants.refresh()
        members = (member.process for member in self._members.values() if member.process)
        descendants.end({*self._descendants.known, *members}, _CLEAN_UP_SECONDS)

    def parts(self) -> list[Report]:
        """Returns the reports to merge, after ending any ranks that have outlived the program."""
        self.poll()
        for job in self._jobs.values():
            if job.running and not job.is_stopped:
                job.is_stopped = True
                who = name_ranks(member.rank for member in job.running) + _of(job.running[0])
                self._incomplete[f"{who} outlived the program, and had to be stopped"] = None
                descendants.end(filter(None, (m.process for m in job.running)), _CLEAN_UP_SECONDS)
        self._stopping = True
        self.poll()
        while self._members:
            self._collect(self._members.popitem()[1])
        for name in list(self._jobs):
            self._close(name)
        coverage = Coverage(unseen=tuple(self._unseen))
        own = Report(
            max(self._sizes, default=0),
            coverage=coverage,
            incomplete=tuple(self._incomplete),
            jobs=len(self._sizes),
        )
        return [own, *self._across, *(without_echo(part, self._fatal) for part in self._parts)]

    def _discover(self) -> None:
        for name in sorted(set(os.listdir(self._processes)) - self._members.keys()):
            self._members[name] = Member(self._processes / name)

    def _read(self, member: Member) -> int:
        records = [record for _, record in member.inbox.poll()]
        for record in records:
            if isinstance(record, Joined):
                if record.job and record.job not in self._jobs:
                    self._jobs[record.job] = Job(record.ranks, self._settings)
                member.join(self._jobs.get(record.job), record.rank)
                member.test = ""
            elif isinstance(record, Ended):
                member.ended = record
                self._leave(member, record.error and f"failed with {record.error}")
            else:
                member.test = record.name if isinstance(record, Testing) else member.test
                member.tell(record)
        return len(records)

    def _leave(self, member: Member, failure: str) -> None:
        """Notes a rank's end. A test may fail its ranks on purpose, so that keeps the verdict."""
        job, words = member.job, f"rank {member.rank}{_of(member)} {failure}"
        if job is not None and failure and not job.is_stopped:
            job.failures[words] = not (member.test or (member.has_left and member.ended is None))
        member.leave(Ended(failure))

    def _collect(self, member: Member) -> None:
        self._leave(member, "was killed")
        self._parts += member.inbox.reports()
        if (failed := member.path / "failed").exists():
            self._incomplete[f"a process could not be checked: {failed.read_text('utf-8')}"] = None
        shutil.rmtree(member.path, ignore_errors=True)

    def _watch_job(self, name: str, job: Job) -> None:
        if not job.running:
            self._close(name)
        elif job.watcher.poll() and not job.is_stopped:
            job.is_stopped = True
            # Only this job: the command may go on to its next test.
            descendants.end(filter(None, (member.process for member in job.running)), 0.2)

    def _close(self, name: str) -> None:
        job = self._jobs.pop(name)
        self._sizes.append(job.ranks)
        fatal = job.watcher.conclude(cut_short=job.is_stopped) if job.is_whole else None
        self._fatal += filter(None, [fatal])
        # Crashes after a fault between the ranks are only consequences of that fault.
        if fatal is None or self._settings.excuses(fatal):
            for words, blocks_verdict in job.failures.items():
                if blocks_verdict:
                    self._incomplete[words] = None
                else:
                    self._unseen[f"the end of a job: {words}"] = None
        if job.is_whole:
            self._across.append(job.watcher.across())
        elif job.has_launched:
            self._incomplete[
                f"only {name_ranks(job.members)} of a job of {counted(job.ranks, 'rank')} could be "
                "followed: on several hosts, use `torchrun ... -m graphfence check`"
            ] = None

    def _scan(self) -> None:
        """Finds processes with torch and no checker. A new fork looks like one for a moment."""
        self._descendants.refresh()
        self._discover()
        followed = {*self._checked, *(member.pid for member in self._members.values())}
        suspects = {p for p in self._descendants.known if p.pid not in followed and has_torch(p)}
        for process in suspects & self._suspects:
            self._incomplete[
                f"`{command_of(process)}` used PyTorch unchecked: it was started with -I, -E or "
                "-S, or without the command's environment"
            ] = None
        self._suspects, self._scanned = set(suspects), time.monotonic()


def _of(member: Member) -> str:
    return f" of {member.test}" if member.test else " of a job that the program started"
