"""Runs one rank count of `graphfence parity`: in this job, or in ranks that it starts."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from graphfence.errors import RankError
from graphfence.inference.engine.job import job_size, joined
from graphfence.inference.engine.options import resolve_options
from graphfence.launch.ranks import QUIET, Ranks
from graphfence.parity import rank as parity_rank
from graphfence.parity.experiment import Experiment
from graphfence.parity.results import Outcome


def compare_on(ranks: int, experiment: Experiment) -> Outcome:
    if job_size() == ranks:
        from graphfence.parity.models import compare_modes

        return compare_modes(experiment)
    # The tuned kernels leave Inductor little to compile. Each rank would wait longer, at its exit,
    # for a pool of compilers to finish starting.
    compilers = {"TORCHINDUCTOR_COMPILE_THREADS": "1"} if experiment.options.tuned else {}
    with Ranks(["-P", "-m", parity_rank.__name__], ranks, defaults=QUIET | compilers) as job:
        job.store.set(parity_rank.TASK_KEY, pickle.dumps(experiment))  # type: ignore[arg-type]
        job.wait()
        if not job.store.check([parity_rank.OUTCOME_KEY]):
            raise RankError("the ranks exited early, with no result")
        return pickle.loads(job.store.get(parity_rank.OUTCOME_KEY))


@contextmanager
def leaving_together() -> Iterator[None]:
    """torchrun kills all ranks when one exits with a verdict, also the one that is printing it."""
    with joined(resolve_options(device="cpu")) as place:
        yield
        if place.group.size > 1:
            dist.barrier()
