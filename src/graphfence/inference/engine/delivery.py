"""Hands a step's result to the generations that were in it."""

import math

from graphfence.errors import InputError
from graphfence.inference.engine.generation import Generation
from graphfence.inference.engine.statistics import Statistics
from graphfence.inference.runtime.options import Options
from graphfence.inference.runtime.runner import Result
from graphfence.inference.scheduling.drafting import DROPPED
from graphfence.inference.scheduling.request import MAX_LOGPROBS
from graphfence.inference.scheduling.scheduler import Scheduler, Step
from graphfence.inference.scheduling.speculating import SpeculativeScheduler


def deliver(
    step: Step[Generation],
    result: Result,
    scheduler: Scheduler[Generation],
    counts: Statistics,
    options: Options,
) -> dict[Generation, None]:
    """Returns the generations that changed.

    A sequence that has ended or was preempted since the step was planned gets nothing.
    """
    changed = _deliver_prompts(step, result, options)
    counts.compile_seconds += result.compile_seconds
    drafts, decodes = step.plan.drafts, len(step.plan.decodes)
    given, kept = [0] * len(step.choosing), [0] * len(step.choosing)
    for index, running in enumerate(step.choosing):
        if not running.live:
            continue
        changed[generation := running.sequence.owner] = None
        first = index * (1 + drafts)
        tokens = result.tokens[first : first + 1 + drafts]
        given[index] = len(tokens) - tokens.count(DROPPED)
        for row, token in enumerate(tokens[: given[index]], first):
            # Checking a draft takes a mask, and a slow one is not computed on this thread.
            if row > first and (
                generation in scheduler.paused or not generation.takes_unmasked(token)
            ):
                break
            if token < 0:
                generation.fail(_not_finite(f"new token {len(generation.token_ids)}", options))
                break
            scheduler.confirm(running, token)
            kept[index] += 1
            if (wanted := generation.request.logprobs) is None:
                generation.add(token)
            else:
                scores = result.scores[row]
                generation.add(token, scores[0], _alternatives(scores, wanted))
        counts.decodes += index < decodes
        counts.drafted_tokens += drafts
    counts.new_tokens += sum(kept)
    if drafts:
        assert isinstance(scheduler, SpeculativeScheduler)
        counts.kept_drafts += scheduler.finish_drafts(step, given, kept)
    return changed


def _deliver_prompts(
    step: Step[Generation], result: Result, options: Options
) -> dict[Generation, None]:
    changed: dict[Generation, None] = {}
    for place in result.prompt_scores.keys() | result.prompt_logits.keys():
        running, chunk = step.chunked[place], step.plan.chunks[place]
        if not running.live:
            continue
        changed[generation := running.sequence.owner] = None
        if place in result.prompt_logits:
            if options.exact and not result.prompt_logits[place].isfinite().all():
                generation.fail(_not_finite("the prompt", options))
            generation.add_logits(chunk.position, result.prompt_logits[place])
        if chunk.scoring is None:
            continue
        # After a preemption, the first scores have already been delivered.
        request = generation.request
        unscored = request.first_scored + len(generation.prompt_logprobs)
        known = unscored - (chunk.position + chunk.scoring.first + 1)
        for row in result.prompt_scores[place][max(known, 0) :]:
            if math.isnan(row[0]):
                generation.fail(_not_finite("the prompt", options))
            rank = None if request.prompt_alternatives is None else int(row[-1])
            generation.add_score(row[0], _alternatives(row, request.scored_alternatives), rank)
    return changed


def _alternatives(row: list[float], wanted: int) -> list[tuple[int, float]]:
    pairs = zip(row[1 + MAX_LOGPROBS :], row[1 : 1 + wanted], strict=False)
    return [(int(token), logprob) for token, logprob in pairs if logprob > -math.inf]


def _not_finite(what: str, options: Options) -> InputError:
    remedy = "use a wider dtype, or check the weights"
    if options.exact:
        remedy = f"a fixed-point sum may have overflowed, so leave out --exact, {remedy}"
    return InputError(f"the logits for {what} are not finite in torch.{options.dtype}: {remedy}")
