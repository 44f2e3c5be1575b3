"""Text, a conversation or token ids, as token ids that the model can take."""

import operator
from collections.abc import Mapping, Sequence
from reprlib import repr as brief
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.text.tokenizer import Message, Tokenizer

Prompt = str | Sequence[int] | Sequence[Message]

# Longer text is refused unread, since tokenizing takes a second or two for a million characters.
MAX_CHARACTERS = 1_000_000
MAX_CHARACTERS_PER_TOKEN = 16

_KINDS = "a prompt is text or a list of token ids or of messages"


def encode_prompt(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer | None,
    prompt: Prompt,
    *,
    chat: bool = False,
    room: int = 0,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> tuple[int, ...]:
    """Token ids that are in the vocabulary, and leave `room` in the context."""
    spec = checkpoint.spec
    if chat and isinstance(prompt, str) and prompt:
        prompt = [{"role": "user", "content": prompt}]
    if isinstance(prompt, str) or is_conversation(prompt):
        tokens = _tokenize(tokenizer, prompt, chat_template_kwargs or {}, spec.context)
    elif chat or chat_template_kwargs:
        raise InputError("a chat template applies to text, not to token ids")
    else:
        tokens = _token_ids(prompt)
    if not tokens:
        raise InputError("a prompt is empty: give at least one token")
    if len(tokens) + room > spec.context:
        raise InputError(
            f"a prompt has {len(tokens)} tokens, but this model's context is {spec.context}: "
            f"shorten it to {spec.context - room} or fewer"
        )
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < spec.vocabulary:
            raise InputError(f"token {brief(token)} is outside the vocabulary of {spec.vocabulary}")
    return tokens


def is_conversation(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def with_system(system: str, prompt: Any) -> Any:
    """A conversation that starts with a system message: its own, if it has one."""
    if isinstance(prompt, str) and prompt:
        prompt = [{"role": "user", "content": prompt}]
    if not is_conversation(prompt) or prompt[0].get("role") == "system":
        return prompt
    return [{"role": "system", "content": system}, *prompt]


def _token_ids(prompt: Any) -> tuple[int, ...]:
    if isinstance(prompt, Mapping):
        raise InputError(f"{_KINDS}: put a single message in a list")
    try:
        return tuple(map(operator.index, prompt))
    except TypeError as error:
        raise InputError(f"{_KINDS}: {error}") from error


def _tokenize(
    tokenizer: Tokenizer | None, prompt: Any, variables: Mapping[str, Any], context: int
) -> tuple[int, ...]:
    if tokenizer is None:
        raise InputError("this checkpoint has no tokenizer: add its files, or give token ids")
    if not isinstance(prompt, str):
        messages = [_message(number, message) for number, message in enumerate(prompt, start=1)]
        _check_text(tokenizer.render(messages, variables), context)
        return tuple(tokenizer.encode_messages(messages, variables))
    if not prompt:
        return ()
    if variables:
        raise InputError("chat_template_kwargs does nothing to plain text: add --chat")
    _check_text(prompt, context)
    return tuple(tokenizer.encode(prompt))


def _check_text(text: str, context: int) -> None:
    most = max(MAX_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * context)
    if len(text) > most:
        raise InputError(
            f"a prompt has {len(text):,} characters, but the limit is {most:,}, "
            f"and this model's context is {context} tokens: shorten it"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"a prompt is not UTF-8 at character {error.start}") from error


def _message(number: int, message: Any) -> Message:
    """With its content as one text. A template would print anything else, or drop it."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'message {number} has no role: write {{"role": ..., "content": ...}}')
    content = message.get("content")
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise InputError(f"the content of message {number} is {brief(content)}, but must be text")
    return {**message, "content": content}


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )
