"""Seeded traffic for an engine with a draft. Pooled ranks run it, so it imports no transformers."""

import random
from contextlib import ExitStack
from unittest import mock

from on_rank import engine_of

from graphfence.inference.engine.engine import Engine
from graphfence.inference.engine.generation import Generation
from graphfence.inference.runtime.buffers import Buffers
from graphfence.inference.scheduling.drafting import Backoff
from graphfence.inference.scheduling.request import Request, Sampling

# A few tokens are likely, so that any draft is often right, and the penalties matter.
FEW = tuple((token, 6.0) for token in (3, 50, 51, 120))
SAMPLINGS = [
    {},
    {"temperature": 3.0},
    {"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.02},
    {"logit_bias": FEW, "frequency_penalty": 0.3},
    {"logit_bias": FEW, "temperature": 1.0, "presence_penalty": 0.7, "repetition_penalty": 1.2},
]


def traffic(seed, count, samplings=SAMPLINGS):
    """Requests that begin in a few ways, each with the steps that pass before the next."""
    draw = random.Random(seed)
    starts = [draw.choices(range(131), k=length) for length in (0, 0, 16, 37)]
    return [
        (
            Request(
                tuple(draw.choice(starts) + draw.choices(range(131), k=draw.randint(1, 20))),
                draw.randint(1, 40),
                Sampling(seed=draw.randrange(99), **draw.choice(samplings)),
                end_tokens=draw.choice([(), (), tuple(range(0, 131, 17))]),
                logprobs=draw.choice([None, None, 2]),
            ),
            draw.choice([0, 0, 0, 1, 3, 9]),
        )
        for _ in range(count)
    ]


def answers(checkpoint, requests, options=None, like_a_gpu=False, drafts_in=1.0):
    """Drafts in about that share of the steps that could. A GPU pads, and has steps in flight."""
    draw, generations = random.Random(0), []
    with ExitStack() as stack:
        stack.enter_context(
            mock.patch.object(Backoff, "allows", lambda *_: draw.random() < drafts_in)
        )
        if like_a_gpu:
            stack.enter_context(mock.patch.object(Buffers, "pads", True))
            stack.enter_context(mock.patch.object(Engine, "_depth", lambda _: 3))
        engine = stack.enter_context(engine_of(checkpoint, **(options or {})))
        for request, steps in requests:
            generations.append(Generation(request, None, 0))
            engine.submit(generations[-1])
            for _ in range(steps):
                engine.step()
        engine.run_until(lambda: not engine.busy)
        assert [each.error for each in generations] == [None] * len(generations)
        return [each.output() for each in generations], engine.statistics()
