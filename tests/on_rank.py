"""What the pooled ranks run for the engine's tests. It imports no transformers, which is slow."""

from contextlib import closing

import torch
import torch.distributed as dist

from graphfence.inference.engine.generation import Generation
from graphfence.inference.engine.start import start_engine
from graphfence.inference.runtime.options import resolve_options
from graphfence.inference.scheduling.request import Request


def engine_of(checkpoint, mode="eager", cache_tokens=None, dtype=None, device="cpu", **rest):
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    options = resolve_options(mode, device, dtype, cache_tokens=cache_tokens, **rest)
    return closing(start_engine(checkpoint, options, ranks))


def run(engine, requests):
    generations = [Generation(request, None, 0) for request in requests]
    for generation in generations:
        engine.submit(generation)
    engine.run_until(lambda: not engine.busy)
    return generations


def answer_of(generation):
    """Its new tokens, or its logits if it keeps them."""
    if generation.error:
        raise generation.error
    return torch.cat(generation.logits) if generation.logits else generation.token_ids


def serve(checkpoint, calls, mode="eager"):
    """For each call, which is a list of requests, their answers."""
    with engine_of(checkpoint, mode) as engine:
        return [list(map(answer_of, run(engine, requests))) for requests in calls]


def serve_turns(checkpoint, prompts, limit):
    """The greedy output of one prompt after another, and how many tokens each found cached."""
    with engine_of(checkpoint) as engine:
        requests = [Request(tuple(prompt), limit, logprobs=0) for prompt in prompts]
        turns = [run(engine, [request])[0] for request in requests]
        return [each.output() for each in turns], [each.cached_tokens for each in turns]
