"""A prompt and its settings as a `Request`, checked in full before any rank sees it."""

import difflib
import logging
import math
import numbers
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from reprlib import repr as brief
from typing import Any, Literal, TypedDict

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.engine.generation_config import (
    banned_tokens,
    refuse_unapplied,
    token_list,
)
from graphfence.inference.scheduling.request import MAX_LOGPROBS, Request, Sampling
from graphfence.inference.text.prompts import Prompt, encode_prompt, with_prompt
from graphfence.inference.text.schemas import schema_grammar
from graphfence.inference.text.tokenizer import Tokenizer

__all__ = ["Prompt", "Settings", "encode_prompt", "make_request"]

log = logging.getLogger(__name__)

DEFAULT_NEW_TOKENS = 256
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1000
MAX_STOP_TOKENS = 1024
LOGPROBS_MODES = ("raw", "processed")
# For each numeric setting: its type, its minimum and its maximum.
_NUMBERS: dict[str, tuple[type, float, float]] = {
    "max_new_tokens": (int, 1, math.inf),
    "min_new_tokens": (int, 0, 2**31),
    "temperature": (float, 0, 1e6),
    "top_k": (int, -1, 2**31),
    "top_p": (float, 0, 1),
    "min_p": (float, 0, 1),
    "seed": (int, 0, 2**63 - 1),
    "repetition_penalty": (float, 0.001, 1000),
    "presence_penalty": (float, -1000, 1000),
    "frequency_penalty": (float, -1000, 1000),
    "logprobs": (int, 0, MAX_LOGPROBS),
}
_MAX_BIAS = 1e6


class Settings(TypedDict, total=False):
    """What is left out, or None, comes from the checkpoint's generation config."""

    chat: bool
    chat_template_kwargs: Mapping[str, Any] | None
    max_new_tokens: int | None
    min_new_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    logprobs_mode: Literal["raw", "processed"] | None
    json_schema: Mapping[str, Any] | None


def make_request(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    prompt: Prompt,
    settings: Mapping[str, Any],
    index: int = 0,
    note: Callable[[str], object] = log.warning,
) -> Request:
    """Builds one request. Requests that share a seed draw different noise for each `index`."""
    request = with_prompt(
        check_settings(checkpoint, tokenizer, settings),
        checkpoint,
        tokenizer,
        prompt,
        chat=bool(settings.get("chat")),
        room=1,
        chat_template_kwargs=settings.get("chat_template_kwargs"),
        json_schema=settings.get("json_schema"),
        ignore_eos=bool(settings.get("ignore_eos")),
    )
    limit = min(request.limit, checkpoint.spec.context - len(request.prompt))
    if limit < request.limit:
        note(f"the context leaves room for {limit} new tokens, not {request.limit}")
    sampling = replace(request.sampling, index=index)
    return replace(request, limit=limit, sampling=sampling)


def check_settings(
    checkpoint: Checkpoint, tokenizer: Tokenizer | None, settings: Mapping[str, Any]
) -> Request:
    """Validates the settings, and returns them as a request whose prompt is still empty."""
    given = _given(settings)
    config, vocabulary = checkpoint.generation, checkpoint.spec.vocabulary
    stop = _stop_strings(given.get("stop", config.get("stop_strings", ())))
    if tokenizer is None and (stop or "json_schema" in given):
        raise InputError(
            "json_schema and stop strings, the checkpoint's stop_strings included, need a "
            "tokenizer: add the checkpoint's"
        )
    ends = [] if given.get("ignore_eos") else token_list(config, "eos_token_id")
    # A special token is left out of the text, where a stop string would look for it.
    special = tokenizer.special_tokens if tokenizer else {}
    ends = [*ends, *(special[string] for string in stop if string in special)]
    stop_tokens = check_stop_tokens(given.get("stop_token_ids", ()), vocabulary)
    # A grammar allows a special token only as an end token.
    ends += set(stop_tokens).intersection(special.values()) if stop_tokens else ()
    return Request(
        prompt=(),
        limit=_number("max_new_tokens", given, config, DEFAULT_NEW_TOKENS),
        sampling=_sampling(given, config, vocabulary),
        end_tokens=tuple(sorted({token for token in ends if 0 <= token < vocabulary})),
        stop=stop,
        seeded="seed" in given,
        logprobs=_number("logprobs", given, {}, 0) if "logprobs" in given else None,
        grammar=schema_grammar(given["json_schema"]) if "json_schema" in given else None,
        stop_tokens=stop_tokens,
        min_new_tokens=_number("min_new_tokens", given, config, 0),
    )


def check_stop_tokens(value: Any, vocabulary: int) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | set | frozenset | range):
        raise InputError(f"stop_token_ids is {brief(value)}, but must be a list of token ids")
    if len(value) > MAX_STOP_TOKENS:
        raise InputError(f"{len(value)} stop_token_ids, but the limit is {MAX_STOP_TOKENS}")
    for token in value:
        is_number = isinstance(token, numbers.Integral) and not isinstance(token, bool)
        if not is_number or not 0 <= token < vocabulary:
            raise InputError(
                f"stop_token_ids has {brief(token)}: use token ids from 0 to {vocabulary - 1}"
            )
    return tuple(sorted(set(map(int, value))))


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    known = list(Settings.__annotations__)
    for name in settings:
        if name not in known:
            close = difflib.get_close_matches(str(name)[:100], known, n=1)
            remedy = f"did you mean {close[0]}?" if close else f"use {', '.join(known)}"
            raise InputError(f"there is no setting {brief(name)}: {remedy}")
    given = {name: value for name, value in settings.items() if value is not None}
    for name in ("chat", "ignore_eos"):
        if given.get(name, False) not in (True, False):
            raise InputError(f"{name} is {brief(given[name])}, but must be true or false")
    if isinstance(given.get("logprobs"), bool):
        raise InputError("logprobs counts alternatives: give 0 for the chosen token alone")
    if (mode := given.get("logprobs_mode", "raw")) not in LOGPROBS_MODES:
        raise InputError(f"logprobs_mode is {brief(mode)}, but must be raw or processed")
    for name in ("chat_template_kwargs", "logit_bias"):
        if not isinstance(given.get(name, {}), Mapping):
            raise InputError(f"{name} is {brief(given[name])}, but must be a dict or JSON object")
    return given


def _sampling(given: Mapping[str, Any], config: Mapping[str, Any], vocabulary: int) -> Sampling:
    top_k = max(_number("top_k", given, config, 0), 0)
    top_p = _number("top_p", given, config, 1.0)
    min_p = _number("min_p", given, config, 0.0)
    # Many clients always send neutral values, such as top_p=1. Those do not ask for sampling.
    cuts = {"top_k": 0 < top_k < vocabulary, "top_p": top_p < 1, "min_p": min_p > 0}
    asks_for_cut = any(cuts[name] for name in given.keys() & cuts.keys())
    samples = config.get("do_sample") or "temperature" in given or asks_for_cut
    temperature = _number("temperature", given, config, 1.0) if samples else 0.0
    entries = given.get("logit_bias", {}).items()
    bias = dict(_bias(token, amount, vocabulary) for token, amount in entries)
    bias |= {token: -math.inf for token in banned_tokens(config) if 0 <= token < vocabulary}
    if len(bias) == vocabulary and max(bias.values()) == -math.inf:
        raise InputError("every token is banned: leave at least one")
    # A temperature or top_p this small leaves only the best token, and underflows in float32.
    greedy = temperature < 1e-20 or top_p < 1e-20
    sampling = Sampling(
        temperature=0.0 if greedy else temperature,
        top_k=top_k,
        top_p=top_p,
        seed=_number("seed", given, {}, secrets.randbits(63)),
        min_p=min_p,
        repetition_penalty=_number("repetition_penalty", given, config, 1.0),
        presence_penalty=_number("presence_penalty", given, {}, 0.0),
        frequency_penalty=_number("frequency_penalty", given, {}, 0.0),
        logit_bias=tuple(sorted(bias.items())),
        processed_logprobs=given.get("logprobs_mode") == "processed",
    )
    refuse_unapplied(config, sampling.draws)
    return sampling


def _number(name: str, given: Mapping[str, Any], config: Mapping[str, Any], default: float) -> Any:
    kind, least, most = _NUMBERS[name]
    value: Any = given.get(name, config.get(name, default))
    is_number = isinstance(value, numbers.Integral if kind is int else numbers.Real)
    if not is_number or not least <= value <= most:
        whose = "" if name in given else "the checkpoint's "
        noun = "a whole number" if kind is int else "a number"
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{whose}{name} is {brief(value)}, but must be {noun} {span}")
    return kind(value)


def _bias(token: Any, amount: Any, vocabulary: int) -> tuple[int, float]:
    # The keys of a JSON object are text.
    if isinstance(token, str) and token.isdecimal() and len(token) < 20:
        token = int(token)
    if not isinstance(token, numbers.Integral) or not 0 <= int(token) < vocabulary:
        raise InputError(
            f"logit_bias has the key {brief(token)}: use token ids from 0 to {vocabulary - 1}"
        )
    number: Any = amount
    if not isinstance(amount, numbers.Real) or not (
        abs(number) <= _MAX_BIAS or number == -math.inf
    ):
        raise InputError(
            f"logit_bias adds {brief(amount)} to token {token}, "
            f"but must add a number from {-_MAX_BIAS} to {_MAX_BIAS}, or minus infinity"
        )
    return int(token), float(amount)


def _stop_strings(value: Any) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value
    if not isinstance(strings, list | tuple) or not all(isinstance(s, str) for s in strings):
        raise InputError(f"stop is {brief(value)}, but must be text or a list of texts")
    if len(strings) > MAX_STOP_STRINGS:
        raise InputError(f"{len(strings)} stop strings, but the limit is {MAX_STOP_STRINGS}")
    for string in strings:
        if not 1 <= len(string) <= MAX_STOP_CHARACTERS:
            raise InputError(
                f"a stop string has {len(string)} characters, "
                f"but must have 1 to {MAX_STOP_CHARACTERS}"
            )
    return tuple(strings)
