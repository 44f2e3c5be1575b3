"""Decides where the ranks run, and starts them."""

import logging
import signal
from contextlib import ExitStack, closing

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.engine.agreement import Agreement
from graphfence.inference.engine.drafts import open_draft
from graphfence.inference.engine.engine import Engine
from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.models.spec import Spec
from graphfence.inference.runtime.job import job_size
from graphfence.inference.runtime.options import Options
from graphfence.inference.runtime.page_layout import PageLayout
from graphfence.inference.scheduling.limits import STEP_LIMITS
from graphfence.inference.workers.commands import Grow, Workers
from graphfence.inference.workers.following import Leading, follow_commands
from graphfence.inference.workers.local import Local
from graphfence.inference.workers.spawned import Spawned

log = logging.getLogger(__name__)
# A server fills a GPU's memory with its KV cache, but takes only this much of a host's.
_CPU_SERVER_BYTES = 1 << 30


def resolve_ranks(checkpoint: Checkpoint, ranks: int | None) -> int:
    """Checks the number of ranks. It defaults to the size of this process's job, or to 1."""
    size = job_size()
    if ranks is None:
        ranks = size or 1
    if type(ranks) is not int:
        raise InputError(f"ranks is {ranks!r}, but must be a whole number")
    if size not in (None, 1) and ranks not in (1, size):
        raise InputError(f"{ranks} ranks, but this job was started with {size}: leave out --ranks")
    checkpoint.spec.shards(ranks)
    return ranks


def start_engine(
    checkpoint: Checkpoint, options: Options, ranks: int, serving: bool = False
) -> Engine:
    """Under torchrun every rank calls this. If `serving`, only rank 0 does, and others `follow`."""
    log.info("loading %s", checkpoint.name)
    draft, drafting = open_draft(checkpoint, options)
    weights, agreement = find_weights(checkpoint), None
    workers: Workers
    if ranks not in (1, job_size()):
        workers = Spawned(weights, options, ranks, draft)
    else:
        workers = local = Local.load(weights, options, ranks, draft)
        if local.place.store is not None and serving:
            workers = Leading(local)
        elif local.place.store is not None:
            agreement = Agreement(local.place)
    with ExitStack() as stack:
        stack.callback(workers.close)
        pages = None
        if options.cache_tokens is not None:
            pages = _fixed_cache(workers, options.cache_tokens)
        elif serving:
            pages = workers.run(Grow(_server_pages(checkpoint.spec, options, workers.layout)))
        _report_sizes(workers.layout, pages, checkpoint.spec.context, serving)
        stack.pop_all()
    return Engine(workers, options, pages, agreement, drafting, weights)


def follow(checkpoint: Checkpoint, options: Options) -> None:
    """Runs the commands of rank 0's engine until it closes."""
    # No handler runs while this rank waits in C++ for a rank 0 that has refused its input.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    ranks = resolve_ranks(checkpoint, None)
    draft, _ = open_draft(checkpoint, options)
    with closing(Local.load(find_weights(checkpoint), options, ranks, draft)) as local:
        follow_commands(local)


def _report_sizes(layout: PageLayout, pages: int | None, context: int, serving: bool) -> None:
    limits = layout.limits
    if limits != STEP_LIMITS[0]:
        log.warning(
            "the weights leave little memory, so at most %d requests run at once, in steps of "
            "%d tokens",
            limits.slots,
            limits.tokens,
        )
    if serving and pages is not None:
        log.info(
            "the KV cache holds %d tokens, and the context is %d", pages * PAGE_TOKENS, context
        )


def _fixed_cache(workers: Workers, tokens: int) -> int:
    wanted = -(-tokens // PAGE_TOKENS)
    if (pages := workers.run(Grow(wanted, least=wanted))) < wanted:
        raise InputError(
            f"a cache of {tokens} tokens does not fit beside the weights: "
            f"use --cache-tokens {pages * PAGE_TOKENS} or fewer"
        )
    return wanted


def _server_pages(spec: Spec, options: Options, layout: PageLayout) -> int:
    tokens = layout.limits.slots * spec.context
    if options.device == "cpu":
        whole, dtype = spec.shards(1)[0], options.torch_dtype
        token_bytes = spec.entry_bytes(whole, dtype, paged=True)
        if tokens_per_state := layout.pages_per_state * PAGE_TOKENS:
            token_bytes += -(-spec.entry_bytes(whole, dtype, paged=False) // tokens_per_state)
        tokens = min(tokens, _CPU_SERVER_BYTES // token_bytes)
    return -(-tokens // PAGE_TOKENS)
