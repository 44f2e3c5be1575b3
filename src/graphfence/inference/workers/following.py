"""A job that somebody else started, in which rank 0 has the engine and the others follow it."""

import itertools
import signal
import time
from collections.abc import Callable
from typing import Any

from graphfence.codec import Codec
from graphfence.distributed.launch.interrupts import interrupts_held
from graphfence.distributed.launch.mail import post, wait_for
from graphfence.errors import GraphfenceError, RankError
from graphfence.inference.runtime.runner import Result
from graphfence.inference.scheduling.plan import Admission, Chunk, Plan
from graphfence.inference.scheduling.request import Sampling
from graphfence.inference.workers.local import Local

_CODEC = Codec([Plan, Admission, Chunk, Sampling])
_METHODS = ("grow", "launch", "warm_up")
# The collectives of a step keep a follower far closer to rank 0 than this many calls.
_CALLS_KEPT = 64
# After SIGTERM a follower stays for as long as rank 0 has work for it.
_SILENCE_SECONDS = 5


class Leading:
    """Rank 0. It posts each call to the job's store before it makes it."""

    def __init__(self, local: Local) -> None:
        assert local.place.store is not None
        self._local, self._store, self._calls = local, local.place.store, 0
        self.windows, self._out_of_step = local.windows, False
        self.collect: Callable[[], Result] = local.collect
        self.forget, self.check = local.forget, local.check

    def grow(self, pages: int, least: int = 0) -> int:
        return self._together("grow", pages, least)

    def launch(self, plan: Plan) -> None:
        self._together("launch", plan)

    def warm_up(self) -> None:
        self._together("warm_up")

    def close(self) -> None:
        try:
            self._post("close")
        finally:
            self._local.close()

    def _together(self, method: str, *arguments: object) -> Any:
        """After a call that was left half done, collectives would meet the wrong partners."""
        if self._out_of_step:
            raise GraphfenceError("the ranks of this model are out of step: load it again")
        with interrupts_held():
            self._out_of_step = True
            self._post(method, *arguments)
            result = getattr(self._local, method)(*arguments)
            self._out_of_step = False
        return result

    def _post(self, *call: object) -> None:
        post(self._store, f"call/{self._calls}", _CODEC.dumps(call))
        self._store.delete_key(f"call/{self._calls - _CALLS_KEPT}")
        self._calls += 1


def follow_calls(local: Local) -> None:
    """Until rank 0 closes. A launcher signals every rank, and rank 0 decides when to stop."""
    store, signals = local.place.store, []
    assert store is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: signals.append(time.monotonic()))

    def give_up(since: float) -> None:
        if signals and time.monotonic() > max(since, signals[0]) + _SILENCE_SECONDS:
            raise RankError("this rank was told to stop, and rank 0 has fallen silent")

    for count in itertools.count():
        method, *arguments = _CODEC.loads(wait_for(store, [f"call/{count}"], give_up)[0])
        if method not in _METHODS:
            return
        getattr(local, method)(*arguments)
        local.forget()
