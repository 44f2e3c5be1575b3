"""Turns the arguments of `LLM.score` into requests that generate nothing and score their ends."""

import numbers
import operator
from collections.abc import Sequence
from reprlib import repr as brief
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.engine.model import Model
from graphfence.inference.scheduling.request import Request
from graphfence.inference.text.prompts import Prompt, check_prompt_tokens, encode_prompt
from graphfence.inference.text.tokenizer import check_prompt_text

Completion = str | Sequence[int]

# The temperatures at which `generate` samples. Below them it is greedy.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-20, 1e6


def scoring_requests(
    model: Model, prompts: Sequence[Prompt], completions: Any, *, temperature: Any, chat: bool
) -> list[Request]:
    """`completions` must be a list with one completion for each prompt."""
    is_number = isinstance(temperature, numbers.Real)
    if not is_number or not _MIN_TEMPERATURE <= temperature <= _MAX_TEMPERATURE:
        raise InputError(
            f"temperature is {brief(temperature)}, but must be a number from {_MIN_TEMPERATURE} "
            f"to {_MAX_TEMPERATURE}: use 1 for the model's own distribution"
        )
    if hasattr(completions, "tolist"):
        completions = completions.tolist()
    if not isinstance(completions, list | tuple) or len(completions) != len(prompts):
        raise InputError(f"completions must be a list of {len(prompts)}: one for each prompt")
    requests = []
    for number, (prompt, completion) in enumerate(zip(prompts, completions, strict=True), start=1):
        try:
            start = encode_prompt(model.checkpoint, model.tokenizer, prompt, chat=chat)
            tokens = start + _encode_completion(model, completion)
            check_prompt_tokens(model.checkpoint, tokens)
        except InputError as error:
            raise InputError(
                f"prompt {number} of {len(prompts)} with its completion: {error}"
            ) from None
        requests.append(
            Request(
                tokens,
                limit=0,
                scores_prompt=True,
                first_scored=len(start),
                score_temperature=float(temperature),
            )
        )
    return requests


def _encode_completion(model: Model, completion: Any) -> tuple[int, ...]:
    if isinstance(completion, str):
        if model.tokenizer is None:
            raise InputError("this checkpoint has no tokenizer: add its files, or give token ids")
        check_prompt_text(completion, model.checkpoint.spec.context)
        return tuple(model.tokenizer.encode(completion, adds_special_tokens=False))
    try:
        return tuple(map(operator.index, completion))
    except TypeError:
        raise InputError(
            f"a completion is text or a list of token ids, not {brief(completion)}"
        ) from None
