"""`graphfence check` as a worker of torchrun, on one host or several.

Each worker runs its rank as a child, so that it outlives a segfault and can stop a deadlock. The
worker of rank 0 is the watcher. All that they share is the job's store.
"""

import atexit
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Self

from torch.distributed import DistError, PrefixStore, Store, TCPStore

from graphfence.checker.analysis.outcome import Report
from graphfence.checker.runs.channel import CODEC, append, lines_of
from graphfence.checker.runs.ending import Ending, Interrupted
from graphfence.checker.runs.process_tree import ProcessTree
from graphfence.checker.runs.supervisor import supervise
from graphfence.checker.runs.waiting import Countdown, within
from graphfence.codec import Codec
from graphfence.distributed.launch.rank import PARENT_VARIABLE, Raised, job_store, raised_by
from graphfence.distributed.launch.ranks import Exit
from graphfence.errors import InputError, RankError

_EXITS = Codec([Exit, Raised])
_FAREWELL_SECONDS = 5.0
_jobs = count()
CUT_SHORT = "cut short"


class TorchrunJob:
    def __init__(
        self,
        runner: Sequence[str],
        program: Sequence[str],
        ranks: int,
        env: Mapping[str, str] | None,
        process_tree: ProcessTree,
    ) -> None:
        self.rank, self.count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if ranks != self.count:
            raise InputError(f"--ranks {ranks}, but torchrun started {self.count}: leave it out")
        if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
            raise InputError(f"RANK is set and {missing[0]} is not: use torchrun, or unset RANK")
        if self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            self._root: Store = TCPStore(
                address, port, None, True, wait_for_workers=False, multi_tenant=True
            )
        else:
            self._root = job_store()
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        prefix = f"graphfence/check/{attempt}/{next(_jobs)}"
        self.store = PrefixStore(prefix, self._root)
        ours = {PARENT_VARIABLE: str(os.getpid()), "TORCHELASTIC_USE_AGENT_STORE": "True"}
        self._child = subprocess.Popen(
            [sys.executable, *runner, prefix, process_tree.folder, *program],
            env={**os.environ, **(env or {}), **ours},
            start_new_session=True,
        )
        self._told = False
        self._process_tree = process_tree
        process_tree.below([self._child.pid], checked=True)

    def exits(self) -> list[Exit]:
        self._tell_exit()
        return [_EXITS.loads(line) for line in lines_of(self.store, "exits")]

    def stop(self) -> None:
        self._kill()
        self.store.set("stop", "")

    def lead(self, report: Report) -> Report:
        """Rank 0's worker hands the report to the others."""
        self.store.set("verdict", CODEC.dumps(report))
        return report

    def process_reports(self) -> list[Report]:
        """Collects from each worker the reports on the processes that its rank has started."""
        parts, keys = (
            self._process_tree.parts(),
            [f"process_tree/{rank}" for rank in range(1, self.count)],
        )
        within(_FAREWELL_SECONDS, lambda: not keys or self.store.check(keys))
        for rank, key in enumerate(keys, 1):
            lost = (Report(0, incomplete=(f"no word from the worker of rank {rank}",)),)
            parts += CODEC.loads(self.store.get(key)) if self.store.check([key]) else lost
        return parts

    def follow(self, ending: Ending) -> Report:
        """Any other worker looks after its own rank, and then returns the report of rank 0."""
        after_signal = Countdown(2 * _FAREWELL_SECONDS)

        def is_over() -> bool:
            self._tell_exit()
            if ending.number and not after_signal.has_started:
                self.store.set(CUT_SHORT, ending.reason())
                after_signal.start()
            return self.store.check(["stop"]) or after_signal.is_over

        supervise(self._process_tree, is_over=is_over)
        if not self._told:
            self._process_tree.stop()
        self._kill()
        self.store.set(f"process_tree/{self.rank}", CODEC.dumps(tuple(self._process_tree.parts())))
        if not within(2 * _FAREWELL_SECONDS, lambda: self.store.check(["verdict"])):
            raise RankError("rank 0 stopped the job without a report")
        return CODEC.loads(self.store.get("verdict"))

    def _tell_exit(self) -> None:
        if self._told or (code := self._child.poll()) is None:
            return
        if not code and not self._process_tree.has_settled():
            return
        raised = raised_by(self.rank, self._root) if code else None
        append(self.store, "exits", _EXITS.dumps(Exit(self.rank, code, time.time(), raised)))
        self._told = True

    def _kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()

    def _farewell(self) -> None:
        """Waits until the report is printed, as torchrun kills all workers when one exits with 1.

        Rank 0 leaves last, because the store is on its host.
        """
        with suppress(DistError):
            if self.rank == 0:
                self.store.set("printed", "")
                within(_FAREWELL_SECONDS, lambda: self.store.add("left", 0) == self.count - 1)
            else:
                within(_FAREWELL_SECONDS, lambda: self.store.check(["printed"]))
                self.store.add("left", 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._kill()
        if isinstance(error, DistError):
            raise RankError(f"rank {self.rank} lost the host of rank 0: {error}") from None
        if error is None or isinstance(error, Interrupted):
            atexit.register(self._farewell)
            return
        with suppress(DistError):
            self._tell_exit()
            if self.rank == 0:
                self.stop()
