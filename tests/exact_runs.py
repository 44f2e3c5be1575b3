"""Runs requests under changing circumstances, on the pooled ranks too."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

from on_rank import answer_of, engine_of, run

from graphfence.inference.engine.generation import Generation
from graphfence.inference.scheduling.request import Request


@dataclass(frozen=True)
class Circumstances:
    # Of the order and the times of arrival.
    seed: int = 0
    mode: str = "eager"
    dtype: str = "float32"
    cache_tokens: int | None = None
    exact: bool = True
    draft: str | None = None
    device: str = "cpu"
    collectives: str = "auto"

    def engine(self, checkpoint):
        options = {name: value for name, value in vars(self).items() if name != "seed"}
        return engine_of(checkpoint, **options)


class Answer(NamedTuple):
    tokens: list
    logprobs: list
    top_logprobs: list
    prompt_logprobs: list
    logits: bytes


def _answer(generation, kept):
    scores = generation.logprobs, generation.top_logprobs, generation.prompt_logprobs
    return Answer(answer_of(generation), *scores, answer_of(kept).numpy().tobytes())


def _for_logits(request):
    return Request(request.prompt[-20:], 0, keeps_logits=True)


def alone(circumstances, checkpoint, requests):
    """Each by itself on one rank, eagerly and with no draft. None finds another's pages."""
    plain = replace(circumstances, mode="eager", cache_tokens=None, draft=None, collectives="auto")
    found = []
    for request in requests:
        with plain.engine(checkpoint) as engine:
            found.append(_answer(*run(engine, [request]), *run(engine, [_for_logits(request)])))
    return found


def answers(circumstances, checkpoint, requests):
    """All together, arriving in a random order while others run. Also gives the statistics."""
    draw = random.Random(circumstances.seed)
    pairs = [[Generation(each, None, 0) for each in (r, _for_logits(r))] for r in requests]
    arrivals = [each for pair in pairs for each in pair]
    draw.shuffle(arrivals)
    with circumstances.engine(checkpoint) as engine:
        for each in arrivals:
            engine.submit(each)
            if draw.random() < 0.3:
                engine.run_until(lambda each=each: bool(each.token_ids) or not engine.busy)
        engine.run_until(lambda: not engine.busy)
        return [_answer(*pair) for pair in pairs], engine.statistics()
