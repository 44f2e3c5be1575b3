"""A request to generate, checked in full before any rank sees it."""

import logging
import math
import numbers
import operator
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.checkpoints.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MAX_BATCH = 64
DEFAULT_NEW_TOKENS = 256
# Of a generation config, with the value at which each does nothing.
_NOT_APPLIED = {"repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_p": 0, "num_beams": 1}

Prompt = str | Sequence[int]


@dataclass(frozen=True, slots=True)
class Sampling:
    """A `temperature` of 0 is greedy. A `top_k` of 0 and a `top_p` of 1 cut nothing."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    @property
    def draws(self) -> bool:
        return self.temperature > 0 and self.top_k != 1

    @property
    def cuts(self) -> bool:
        return self.draws and (self.top_k > 0 or self.top_p < 1)


GREEDY = Sampling()


@dataclass(frozen=True, slots=True)
class Request:
    prompts: tuple[tuple[int, ...], ...]
    # For each prompt, the most tokens to generate.
    limits: tuple[int, ...]
    sampling: Sampling = GREEDY
    stop: frozenset[int] = frozenset()


def make_request(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    prompts: Sequence[Prompt],
    *,
    chat: bool = False,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    ignore_eos: bool = False,
) -> Request:
    """What is None comes from the checkpoint's generation config."""
    config = checkpoint.generation
    encoded = encode_prompts(checkpoint, tokenizer, prompts, chat, room=1)
    if max_new_tokens is None:
        max_new_tokens = config.get("max_new_tokens", DEFAULT_NEW_TOKENS)
    wanted = int(_number("max_new_tokens", max_new_tokens, numbers.Integral, 1, math.inf))
    limits = tuple(min(wanted, checkpoint.spec.context - len(prompt)) for prompt in encoded)
    if min(limits) < wanted:
        log.warning("the context leaves room for %d new tokens, not %d", min(limits), wanted)
    eos = [] if ignore_eos or config.get("eos_token_id") is None else config["eos_token_id"]
    stop = frozenset(
        int(_number("eos_token_id", token, numbers.Integral, -1, math.inf))
        for token in (eos if isinstance(eos, list) else [eos])
    )
    return Request(encoded, limits, _sampling(config, temperature, top_k, top_p, seed), stop)


def note_unapplied(checkpoint: Checkpoint) -> None:
    for name, neutral in _NOT_APPLIED.items():
        if checkpoint.generation.get(name, neutral) != neutral:
            log.warning("the generation config sets %s, which graphfence does not apply", name)


def encode_prompts(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    prompts: Sequence[Prompt],
    chat: bool,
    room: int,
) -> tuple[tuple[int, ...], ...]:
    """Token ids that are in the vocabulary, and leave `room` in the context."""
    if not 1 <= len(prompts) <= MAX_BATCH:
        raise InputError(f"{len(prompts)} prompts, but a batch holds 1 to {MAX_BATCH}")
    spec = checkpoint.spec
    encoded = tuple(_token_ids(prompt, tokenizer, chat) for prompt in prompts)
    for tokens in encoded:
        if not tokens:
            raise InputError("a prompt is empty: give at least one token")
        if len(tokens) + room > spec.context:
            raise InputError(
                f"a prompt has {len(tokens)} tokens, but this model's context is {spec.context}: "
                f"shorten it to {spec.context - room} or fewer"
            )
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < spec.vocabulary:
                raise InputError(f"token {token} is outside the vocabulary of {spec.vocabulary}")
    return encoded


def _token_ids(prompt: Prompt, tokenizer: Tokenizer | None, chat: bool) -> tuple[int, ...]:
    if not isinstance(prompt, str):
        if chat:
            raise InputError("a chat template applies to text, not to token ids")
        try:
            return tuple(map(operator.index, prompt))
        except TypeError as error:
            raise InputError(f"a prompt is text or a list of token ids: {error}") from error
    if tokenizer is None:
        raise InputError("this checkpoint has no tokenizer: add its files, or give token ids")
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"a prompt is not UTF-8 at character {error.start}") from error
    return tuple(tokenizer.encode(prompt, chat)) if prompt else ()


def _sampling(
    config: dict[str, Any],
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
) -> Sampling:
    if temperature is None:
        samples = config.get("do_sample") or top_k is not None or top_p is not None
        temperature = config.get("temperature", 1.0) if samples else 0.0
    top_k = config.get("top_k", 0) if top_k is None else top_k
    top_p = config.get("top_p", 1.0) if top_p is None else top_p
    seed = secrets.randbits(63) if seed is None else seed
    temperature = float(_number("temperature", temperature, numbers.Real, 0, 1e6))
    top_k = int(_number("top_k", top_k, numbers.Integral, 0, 2**31))
    top_p = float(_number("top_p", top_p, numbers.Real, 0, 1))
    seed = int(_number("seed", seed, numbers.Integral, 0, 2**63 - 1))
    # Either leaves only the best token, and would underflow in float32.
    greedy = temperature < 1e-20 or top_p < 1e-20
    return Sampling(0.0 if greedy else temperature, top_k, top_p, seed)


def _number(name: str, value: Any, kind: type, least: float, most: float) -> Any:
    number: Any = value
    if not isinstance(value, kind) or not least <= number <= most:
        noun = "a whole number" if kind is numbers.Integral else "a number"
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} is {value!r}, but must be {noun} {span}")
    return value
