"""Runs one rank count of `graphfence parity`: in this job, or in ranks that it starts."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from graphfence.distributed.launch.peers import Peers, meet
from graphfence.distributed.launch.ranks import QUIET, Ranks
from graphfence.errors import RankError
from graphfence.inference.runtime.job import job_size
from graphfence.parity import rank as parity_rank
from graphfence.parity.experiment import Experiment
from graphfence.parity.gathering import CODEC
from graphfence.parity.results import Outcome


def compare_on(ranks: int, experiment: Experiment) -> Outcome:
    if job_size() == ranks:
        from graphfence.parity.models import compare_modes

        return compare_modes(experiment)
    # The tuned kernels leave Inductor little to compile. Each rank would wait longer, at its exit,
    # for a pool of compilers to finish starting.
    compilers = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} if experiment.options.tuned else {}
    # A pickle goes through a folder that only this user can open. Anyone can write to the store.
    with TemporaryDirectory(prefix="graphfence-") as private:
        file = Path(private, "experiment")
        file.write_bytes(pickle.dumps(experiment))
        program = ["-P", "-m", parity_rank.__name__, str(file)]
        with Ranks(program, ranks, defaults=QUIET | compilers) as job:
            job.wait()
            if not job.store.check([parity_rank.OUTCOME_KEY]):
                raise RankError("the ranks exited early, with no result")
            return CODEC.loads(job.store.get(parity_rank.OUTCOME_KEY))


@contextmanager
def leaving_together() -> Iterator[None]:
    """torchrun kills all ranks when one exits with a verdict, also the one that is printing it."""
    peers = meet() if (job_size() or 1) > 1 else Peers()
    try:
        yield
    finally:
        peers.gather(b"")
