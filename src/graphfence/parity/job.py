"""Compares a model at one rank count, on torchrun's ranks or on ranks that it starts."""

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
    # With the tuned kernels Inductor has little to compile, and a pool of compile workers would
    # take longer to start than it saves.
    compilers = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} if experiment.options.tuned else {}
    # Any local user can write to the store, so the pickle goes through a private folder.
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
    """Keeps all ranks alive until the report is out, as torchrun kills them when one exits."""
    peers = meet() if (job_size() or 1) > 1 else Peers()
    try:
        yield
    finally:
        peers.gather(b"")
