"""Text to tokens and back."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.checkpoints.config import read_config
from graphfence.inference.checkpoints.files import ModelFiles

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_FILES = ("*token*.json", "tekken.json", "merges.txt", "*.jinja", "config.json", *_VOCABULARY_FILES)
_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"


class Tokenizer(Protocol):
    def encode(self, text: str, chat: bool) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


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
    def encode(self, text: str, chat: bool) -> list[int]:
        if chat:
            raise InputError("a random: model has no chat template: leave out --chat")
        return list(text.encode())

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(token % 256 for token in tokens).decode(errors="replace")


class _Pretrained:
    def __init__(self, files: ModelFiles) -> None:
        from transformers import AutoTokenizer

        config, _ = read_config(files.read_json("config.json") or {})
        try:
            # transformers refuses a byte-order mark in JSON, and takes a template's for text.
            with TemporaryDirectory() as copy:
                for path in {path for name in _FILES for path in files.folder.glob(name)}:
                    Path(copy, path.name).write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
                self._tokenizer: Any = AutoTokenizer.from_pretrained(
                    copy, config=config, trust_remote_code=False
                )
        except Exception as error:  # the tokenizers library raises plain Exception
            reason = " ".join(str(error).split())
            raise InputError(f"the tokenizer in {files.folder} cannot be read: {reason}") from error

    def encode(self, text: str, chat: bool) -> list[int]:
        if chat:
            if not self._tokenizer.chat_template:
                raise InputError("this model has no chat template: leave out --chat")
            text = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True, tokenize=False
            )
        # A template writes the special tokens itself.
        return self._tokenizer.encode(text, add_special_tokens=not chat, verbose=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(
            list(tokens), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
