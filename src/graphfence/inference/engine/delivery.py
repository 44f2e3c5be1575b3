"""Hands a step's result to the generations that were in it."""

import math

from graphfence.errors import InputError
from graphfence.inference.engine.generation import Generation
from graphfence.inference.runtime.runner import Result
from graphfence.inference.scheduling.request import MAX_LOGPROBS
from graphfence.inference.scheduling.scheduler import Scheduler, Step


def deliver(
    step: Step[Generation], result: Result, scheduler: Scheduler[Generation], dtype: str
) -> dict[Generation, None]:
    """Returns those that changed. One that has ended or was preempted since gets nothing."""
    changed: dict[Generation, None] = {}
    for place in result.prompt_scores.keys() | result.prompt_logits.keys():
        seat, position = step.chunked[place], step.plan.chunks[place].position
        if not seat.live:
            continue
        changed[generation := seat.sequence.owner] = None
        # After a preemption, the first of them have been delivered before.
        if place in result.prompt_logits:
            generation.add_logits(position, result.prompt_logits[place])
        known = len(generation.prompt_logprobs) - position
        for row in result.prompt_scores.get(place, [])[max(known, 0) :]:
            if math.isnan(row[0]):
                generation.fail(_not_finite("the prompt", dtype))
            generation.add_score(row[0], _alternatives(row, generation))
    for index, (seat, token) in enumerate(zip(step.choosing, result.tokens, strict=False)):
        if not seat.live:
            continue
        changed[generation := seat.sequence.owner] = None
        if token < 0:
            generation.fail(_not_finite(f"new token {len(generation.token_ids)}", dtype))
            continue
        scheduler.confirm(seat, token)
        if generation.request.logprobs is None:
            generation.add(token)
        else:
            row = result.scores[index]
            generation.add(token, row[0], _alternatives(row, generation))
    return changed


def _alternatives(row: list[float], generation: Generation) -> list[tuple[int, float]]:
    wanted = generation.request.logprobs or 0
    pairs = zip(row[1 + MAX_LOGPROBS :], row[1 : 1 + wanted], strict=False)
    return [(int(token), logprob) for token, logprob in pairs if logprob > -math.inf]


def _not_finite(what: str, dtype: str) -> InputError:
    return InputError(
        f"the logits for {what} are not finite in torch.{dtype}: "
        "use a wider dtype, or check the weights"
    )
