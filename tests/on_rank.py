"""What the pooled ranks run for the engine's tests. It imports no transformers, which is slow."""

from contextlib import closing

import torch.distributed as dist

from graphfence.inference.engine import loop, results
from graphfence.inference.engine.local import LocalEngine
from graphfence.inference.engine.options import resolve_options


def serve(weights, requests, mode="eager"):
    """For each request the new tokens of its prompts, or their logits if it has no limits."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    with closing(LocalEngine(weights, resolve_options(mode, "cpu"), ranks)) as engine:
        return [_answer(engine, request) for request in requests]


def _answer(engine, request):
    if not request.limits:
        return list(engine.run(loop.logits, request))
    steps = list(engine.run(loop.generate, request))
    return [output.token_ids for output in results.outputs(request, steps, None)]
