"""Runs one rank count of `graphfence parity`: in this job, or in ranks that run this module."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from graphfence.cli.progress import progress
from graphfence.engine.job import job_size, joined
from graphfence.engine.options import resolve_options
from graphfence.errors import RankError
from graphfence.launch.rank import job_store, supervised
from graphfence.launch.ranks import Ranks
from graphfence.parity.experiment import Experiment
from graphfence.parity.results import Outcome

_TASK_KEY, _OUTCOME_KEY = "graphfence/parity/task", "graphfence/parity/outcome"


def compare_on(ranks: int, experiment: Experiment) -> Outcome:
    if job_size() == ranks:
        return _compare_here(experiment)
    with Ranks(["-P", "-m", __name__], ranks) as job:
        job.store.set(_TASK_KEY, pickle.dumps(experiment))  # type: ignore[arg-type]
        job.wait()
        if not job.store.check([_OUTCOME_KEY]):
            raise RankError("the ranks exited early, with no result")
        return pickle.loads(job.store.get(_OUTCOME_KEY))


@contextmanager
def leaving_together() -> Iterator[None]:
    """torchrun kills all ranks when one exits with a verdict, also the one that is printing it."""
    with joined(resolve_options(device="cpu")) as place:
        yield
        if place.group.size > 1:
            dist.barrier()


def _compare_here(experiment: Experiment) -> Outcome:
    from graphfence.parity.models import compare_modes

    return compare_modes(experiment)


if __name__ == "__main__":
    with supervised(), progress():
        store = job_store()
        outcome = _compare_here(pickle.loads(store.get(_TASK_KEY)))
        store.set(_OUTCOME_KEY, pickle.dumps(outcome))  # type: ignore[arg-type]
