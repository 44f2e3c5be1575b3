"""Takes generations through an engine: any number of them, or one piece by piece."""

from collections.abc import Generator, Iterable, Sequence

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
    """Each when it is done. They are taken as there is room, and cancelled if this ends early."""
    waiting, running = iter(generations), list[Generation]()
    # The first of those taken last, while there is room for more.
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
    """The text of one that was submitted, as it grows. It is cancelled if this ends early."""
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


def first_failure(generations: Sequence[Generation]) -> BaseException | None:
    """Of a batch, it says which prompt failed, and its `outputs` has those of the others."""
    for number, generation in enumerate(generations, start=1):
        if isinstance(generation.error, InputError) and len(generations) > 1:
            error = InputError(f"prompt {number} of {len(generations)}: {generation.error}")
            error.outputs = [None if each.error else each.output() for each in generations]
            return error
        if generation.error is not None:
            return generation.error
    return None
