"""Text to tokens and back."""

import inspect
import textwrap
from codecs import BOM_UTF8
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.checkpoints.config import read_config
from graphfence.inference.checkpoints.detokenizer import ByteStream, TextStream, TokenStream
from graphfence.inference.checkpoints.files import ModelFiles

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_FILES = ("*token*.json", "tekken.json", "merges.txt", "*.jinja", "config.json", *_VOCABULARY_FILES)
_PLAIN_TEXT = "give plain text, without --chat or messages"
_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
# The arguments of `apply_chat_template` that say what to render. The rest say how, or with what.
_TEMPLATE_ARGUMENTS = {"tools", "documents", "add_generation_prompt", "continue_final_message"}

Message = Mapping[str, Any]


class Tokenizer(Hashable, Protocol):
    """Any thread may use it."""

    # transformers' own object. None for a `random:` model.
    pretrained: Any

    def encode(self, text: str, chat: bool = False) -> list[int]: ...

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """A conversation in the chat template, up to where the answer begins."""

    def encode_rendered(self, text: str) -> list[int]:
        """Adds no special tokens, since a template writes them itself."""

    def decode(self, tokens: Sequence[int], keeps_special_tokens: bool = False) -> str: ...

    def stream(self, keeps_special_tokens: bool = False) -> TextStream: ...


def open_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    """None for a checkpoint that comes without one, which then takes only token ids."""
    if checkpoint.files is None:
        return _Bytes()
    if not any((checkpoint.files.folder / name).exists() for name in _VOCABULARY_FILES):
        return None
    return _Pretrained(checkpoint.files)


def whole_characters(tokenizer: Tokenizer, tokens: Iterable[int]) -> Iterator[str]:
    """Pieces that join to `decode(tokens)`, each as soon as its last character is complete."""
    # Only a short tail is decoded. It starts with tokens already shown, because a tokenizer may
    # drop the space before the first word.
    tail: list[int] = []
    shown_tokens, shown_text = 0, ""
    for token in tokens:
        tail.append(token)
        text = tokenizer.decode(tail)
        if len(text) > len(shown_text) and not text.endswith(_BROKEN_CHARACTER):
            yield text[len(shown_text) :]
            if tokenizer.decode(tail[shown_tokens:]):
                tail = tail[shown_tokens:]
            shown_tokens, shown_text = len(tail), tokenizer.decode(tail)
    if rest := tokenizer.decode(tail)[len(shown_text) :]:
        yield rest


class _Bytes:
    pretrained = None

    def encode(self, text: str, chat: bool = False) -> list[int]:
        return list((self.render([], {}) if chat else text).encode())

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        raise InputError(f"a random: model has no chat template: {_PLAIN_TEXT}")

    def encode_rendered(self, text: str) -> list[int]:
        return self.encode(text)

    def decode(self, tokens: Sequence[int], keeps_special_tokens: bool = False) -> str:
        return bytes(token % 256 for token in tokens).decode(errors="replace")

    def stream(self, keeps_special_tokens: bool = False) -> TextStream:
        return ByteStream()


class _Pretrained:
    def __init__(self, files: ModelFiles) -> None:
        from transformers import AutoTokenizer

        config, _ = read_config(files.read_json("config.json") or {})
        try:
            # transformers refuses a byte-order mark in JSON, and takes a template's for text.
            with TemporaryDirectory() as copy:
                for path in {path for name in _FILES for path in files.folder.glob(name)}:
                    Path(copy, path.name).write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
                self.pretrained: Any = AutoTokenizer.from_pretrained(
                    copy, config=config, trust_remote_code=False
                )
        except Exception as error:  # the tokenizers library raises plain Exception
            reason = " ".join(str(error).split())
            raise InputError(f"the tokenizer in {files.folder} cannot be read: {reason}") from error
        # The first call turns off a file's padding and truncation, a write that would fail while
        # another thread encodes.
        self.encode("")
        backend = getattr(self.pretrained, "backend_tokenizer", None)
        added = {} if backend is None else backend.get_added_tokens_decoder()
        self._special = frozenset(token for token, entry in added.items() if entry.special)
        arguments = inspect.signature(self.pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "messages"} - _TEMPLATE_ARGUMENTS

    def encode(self, text: str, chat: bool = False) -> list[int]:
        if chat:
            return self.encode_rendered(self.render([{"role": "user", "content": text}], {}))
        return self.pretrained.encode(text, verbose=False)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        if not getattr(self.pretrained, "chat_template", True):
            raise InputError(f"this model has no chat template: {_PLAIN_TEXT}")
        if reserved := self._reserved & variables.keys():
            raise InputError(f"chat_template_kwargs cannot set {min(reserved)}: leave it out")
        answers = {"add_generation_prompt": not variables.get("continue_final_message")}
        try:
            return self.pretrained.apply_chat_template(
                list(messages), tokenize=False, **{**answers, **variables}
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template failed: {one_line(error)}") from error

    def encode_rendered(self, text: str) -> list[int]:
        return self.pretrained.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, tokens: Sequence[int], keeps_special_tokens: bool = False) -> str:
        return self.pretrained.decode(
            list(tokens),
            skip_special_tokens=not keeps_special_tokens,
            clean_up_tokenization_spaces=False,
        )

    def stream(self, keeps_special_tokens: bool = False) -> TextStream:
        return TokenStream(
            lambda tokens: self.decode(tokens, keeps_special_tokens),
            getattr(self.pretrained, "backend_tokenizer", None),
            frozenset() if keeps_special_tokens else self._special,
        )


def one_line(error: object) -> str:
    """Another library's message, which may quote much of the input."""
    return textwrap.shorten(str(error)[:1000], 300, placeholder=" ...")
