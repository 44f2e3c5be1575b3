"""Runs generations on an engine: any number of them as a batch, or one as a stream of text."""

import json
from collections.abc import Generator, Iterable, Sequence
from dataclasses import fields
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.engine.engine import Engine
from graphfence.inference.engine.generation import Generation

# Enough to fill the engine's slots and cache, and few enough to bound the host's memory.
_MOST_GENERATIONS, _MOST_PROMPT_TOKENS = 1024, 4_000_000
# No step runs while prompts are read and tokenized, so they are taken a few steps' worth at a time.
_TOKENS_AT_ONCE = 16_384


def as_they_end(
    engine: Engine, generations: Iterable[Generation]
) -> Generator[Generation, None, None]:
    """Yields each generation when it is done.

    New ones are submitted as there is room. Closing the iterator cancels those still running.
    """
    waiting, running = iter(generations), list[Generation]()
    # The first of the last group submitted. Once it has a token, the next group may follow.
    newest: Generation | None = None

    def ready() -> bool:
        return bool(newest and newest.token_ids) or any(each.done for each in running)

    try:
        while True:
            before = len(running)
            room = _MOST_PROMPT_TOKENS - sum(len(each.request.prompt) for each in running)
            taken = 0
            while len(running) < _MOST_GENERATIONS and taken < min(room, _TOKENS_AT_ONCE):
                if (generation := next(waiting, None)) is None:
                    break
                running.append(generation)
                engine.submit(generation)
                taken += len(generation.request.prompt)
            if not running:
                return
            newest = running[before] if taken >= _TOKENS_AT_ONCE else None
            engine.run_until(ready)
            for generation in [each for each in running if each.done]:
                running.remove(generation)
                yield generation
    finally:
        for generation in running:
            engine.cancel(generation)


def pieces(engine: Engine, generation: Generation) -> Generator[str, None, None]:
    """Yields a submitted generation's text as it grows. Closing the iterator cancels it."""
    shown = 0

    def ready() -> bool:
        return generation.done or len(generation.text) > shown

    try:
        while True:
            engine.run_until(ready)
            done, text = generation.done, generation.text
            if len(text) > shown:
                piece, shown = text[shown:], len(text)
                yield piece
            if done:
                break
    finally:
        engine.cancel(generation)
    if generation.error is not None:
        raise generation.error


def fail_incomplete_json(generation: Generation, limit_name: str) -> None:
    """Fails a finished generation whose JSON was cut short. The remedy names `limit_name`."""
    request = generation.request
    if request.grammar is None or generation.error is not None:
        return
    if generation.finish_reason == "length":
        generation.error = InputError(
            f"the JSON was cut short at the limit of {request.limit} new tokens: raise {limit_name}"
        )
    elif request.stop and not _is_json(generation.text):
        generation.error = InputError("a stop string cut the JSON short: leave it out")
    elif request.stop_tokens and not _is_json(generation.text):
        generation.error = InputError("one of stop_token_ids cut the JSON short: leave it out")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def result_fields(generation: Generation) -> dict[str, Any]:
    """A finished generation as JSON: its output, or its error with any text that came before."""
    if generation.error is None:
        output = generation.output()
        return {field.name: getattr(output, field.name) for field in fields(output)}
    so_far = {"partial_text": generation.text} if generation.text else {}
    return {"error": str(generation.error), **so_far}


def first_failure(generations: Sequence[Generation]) -> BaseException | None:
    """The first error. In a batch it names its prompt, and has the others' `outputs`."""
    for number, generation in enumerate(generations, start=1):
        if isinstance(generation.error, InputError) and len(generations) > 1:
            error = InputError(f"prompt {number} of {len(generations)}: {generation.error}")
            error.outputs = [None if each.error else each.output() for each in generations]
            return error
        if generation.error is not None:
            return generation.error
    return None
