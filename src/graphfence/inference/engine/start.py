"""Decides where the ranks run, and starts them."""

import logging

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint, find_weights
from graphfence.inference.engine.job import job_size
from graphfence.inference.engine.local import LocalEngine
from graphfence.inference.engine.options import Options
from graphfence.inference.engine.remote import RemoteEngine

log = logging.getLogger(__name__)

Engine = LocalEngine | RemoteEngine


def resolve_ranks(checkpoint: Checkpoint, ranks: int | None) -> int:
    """By default the size of the job that this process belongs to, or 1."""
    size = job_size()
    if ranks is None:
        ranks = size or 1
    if type(ranks) is not int:
        raise InputError(f"ranks is {ranks!r}, but must be a whole number")
    if size not in (None, 1) and ranks not in (1, size):
        raise InputError(f"{ranks} ranks, but this job was started with {size}: leave out --ranks")
    checkpoint.spec.shards(ranks)
    return ranks


def start_engine(checkpoint: Checkpoint, options: Options, ranks: int) -> Engine:
    log.info("loading %s", checkpoint.name)
    in_process = ranks in (1, job_size())
    return (LocalEngine if in_process else RemoteEngine)(find_weights(checkpoint), options, ranks)
