"""Workers under torchrun: rank 0 has the engine, and the other ranks follow its commands."""

import itertools
import signal
import time

from graphfence.codec import Codec
from graphfence.distributed.launch.interrupts import interrupts_held
from graphfence.errors import GraphfenceError, RankError
from graphfence.inference.scheduling.plan import Admission, Chunk, Plan, Scoring, SlotState
from graphfence.inference.scheduling.request import Sampling
from graphfence.inference.workers.commands import COMMANDS, Answer, Command
from graphfence.inference.workers.local import Local

_CODEC = Codec([*COMMANDS, Plan, Admission, Chunk, Scoring, SlotState, Sampling])
# A step's collectives keep a follower far fewer than this many commands behind rank 0.
_COMMANDS_KEPT = 64
# After SIGTERM, a follower stays until rank 0 has sent no command for this long.
_SILENCE_SECONDS = 5


class Leading:
    """Rank 0, which posts each command to the job's mailbox before it runs the command itself."""

    def __init__(self, local: Local) -> None:
        self.layout = local.layout
        self._local, self._posted, self._out_of_step = local, 0, False

    def run(self, command: Command[Answer]) -> Answer:
        if not command.on_every_rank:
            return self._local.run(command)
        # After a command that was left half done, collectives would meet the wrong partners.
        if self._out_of_step:
            raise GraphfenceError("the ranks of this model are out of step: load it again")
        with interrupts_held():
            self._out_of_step = True
            self._post(command)
            answer = self._local.run(command)
            self._out_of_step = False
        return answer

    def check(self) -> None:
        self._local.check()

    def close(self) -> None:
        try:
            self._post(None)
        finally:
            self._local.close()

    def _post(self, command: Command | None) -> None:
        place = self._local.place
        with place.waiting():
            place.peers.post(f"command/{self._posted}", _CODEC.dumps(command).encode())
            place.peers.delete(f"command/{self._posted - _COMMANDS_KEPT}")
        self._posted += 1


def follow_commands(local: Local) -> None:
    """Runs rank 0's commands until it closes its engine.

    A launcher signals every rank, but rank 0 decides when to stop, so that a server can drain.
    """
    place, signals = local.place, []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: signals.append(time.monotonic()))

    def on_wait(waited: float) -> None:
        place.check()
        if signals and min(waited, time.monotonic() - signals[0]) > _SILENCE_SECONDS:
            raise RankError("this rank was told to stop, and rank 0 has fallen silent")

    for count in itertools.count():
        with place.waiting():
            (message,) = place.peers.receive([f"command/{count}"], on_wait)
        if (command := _CODEC.loads(message)) is None:
            return
        local.run(command)
        local.forget()
