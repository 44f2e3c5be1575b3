"""Text to tokens and back."""

import inspect
from codecs import BOM_UTF8
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from graphfence.errors import InputError, one_line
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.checkpoints.config import read_config
from graphfence.inference.checkpoints.files import CONFIG, VOCABULARY_FILES, ModelFiles
from graphfence.inference.text.detokenizer import ByteStream, TextStream, TokenStream

_OTHER_FILES = ("*token*.json", "merges.txt", "*.jinja", "additional_chat_templates/*.jinja")
_PLAIN_TEXT = "give plain text, without --chat or messages"
_BROKEN_CHARACTER = "\N{REPLACEMENT CHARACTER}"
# The arguments of `apply_chat_template` that say what to render. The rest say how, or with what.
_TEMPLATE_ARGUMENTS = {"tools", "documents", "add_generation_prompt", "continue_final_message"}

Message = Mapping[str, Any]


class Tokenizer(Hashable, Protocol):
    """Any thread may use it, and encoding releases the GIL."""

    # transformers' own object. None for a `random:` model.
    pretrained: Any
    # Those that `decode` leaves out, by their text.
    special_tokens: Mapping[str, int]

    def encode(self, text: str) -> list[int]: ...

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """A conversation in the chat template, up to where the answer begins."""

    def encode_messages(
        self, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> list[int]: ...

    def decode(self, tokens: Sequence[int], keeps_special_tokens: bool = False) -> str: ...

    def stream(self, keeps_special_tokens: bool = False) -> TextStream: ...


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    files = checkpoint.tokenizer_files
    return files is None or any(map(files.has, VOCABULARY_FILES))


def open_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    """None for a checkpoint that comes without one, which then takes only token ids."""
    if checkpoint.files is None or checkpoint.tokenizer_files is None:
        return _Bytes()
    if not has_tokenizer(checkpoint):
        return None
    config, _ = read_config(checkpoint.files.read_json(CONFIG) or {})
    return _Pretrained(checkpoint.tokenizer_files, config)


def tokenizer_paths(folder: Path) -> list[Path]:
    patterns = (*VOCABULARY_FILES, *_OTHER_FILES)
    return sorted({path for name in patterns for path in folder.glob(name) if path.is_file()})


class _Bytes:
    pretrained = None
    special_tokens: Mapping[str, int] = {}

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        raise InputError(f"a random: model has no chat template: {_PLAIN_TEXT}")

    def encode_messages(
        self, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> list[int]:
        return self.encode(self.render(messages, variables))

    def decode(self, tokens: Sequence[int], keeps_special_tokens: bool = False) -> str:
        return bytes(token % 256 for token in tokens).decode(errors="replace")

    def stream(self, keeps_special_tokens: bool = False) -> TextStream:
        return ByteStream()


class _Pretrained:
    def __init__(self, files: ModelFiles, config: Any) -> None:
        # transformers chooses some tokenizers' class by the model's name.
        config.name_or_path = files.name
        try:
            with _without_byte_order_marks(files.folder) as folder:
                self.pretrained: Any = _load(Path(folder), config)
            # The first call turns off a file's padding and truncation, a write that would fail
            # while another thread encodes.
            self.encode("")
        except Exception as error:  # the tokenizers library raises plain Exception
            reason = one_line(error)
            raise InputError(f"the tokenizer in {files.folder} cannot be read: {reason}") from error
        self._backend = getattr(self.pretrained, "backend_tokenizer", None)
        self.special_tokens: Mapping[str, int] = self._find_special_tokens()
        self._skipped = frozenset(self.special_tokens.values())
        arguments = inspect.signature(self.pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "messages", "conversations"} - _TEMPLATE_ARGUMENTS

    def encode(self, text: str) -> list[int]:
        return self.pretrained.encode(text, verbose=False)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        return self._apply_template(messages, variables, tokenize=False)

    def encode_messages(
        self, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> list[int]:
        # Else transformers warns of a prompt past the tokenizer's own idea of the context.
        quiet = {} if self._backend is None else {"tokenizer_kwargs": {"verbose": False}}
        return self._apply_template(messages, variables, return_dict=False, **quiet)

    def decode(self, tokens: Sequence[int], keeps_special_tokens: bool = False) -> str:
        return self.pretrained.decode(
            list(tokens),
            skip_special_tokens=not keeps_special_tokens,
            clean_up_tokenization_spaces=False,
        )

    def stream(self, keeps_special_tokens: bool = False) -> TextStream:
        return TokenStream(
            lambda tokens: self.decode(tokens, keeps_special_tokens),
            self._backend,
            frozenset() if keeps_special_tokens else self._skipped,
        )

    def _find_special_tokens(self) -> dict[str, int]:
        if self._backend is None:
            tokens = self.pretrained.all_special_ids
            return dict(zip(self.pretrained.convert_ids_to_tokens(tokens), tokens, strict=True))
        added = self._backend.get_added_tokens_decoder()
        return {entry.content: token for token, entry in added.items() if entry.special}

    def _apply_template(
        self, messages: Sequence[Message], variables: Mapping[str, Any], **how: Any
    ) -> Any:
        if not self.pretrained.chat_template:
            raise InputError(f"this model has no chat template: {_PLAIN_TEXT}")
        if reserved := self._reserved & variables.keys():
            raise InputError(f"chat_template_kwargs cannot set {min(reserved)}: leave it out")
        answers = {"add_generation_prompt": not variables.get("continue_final_message")}
        try:
            return self.pretrained.apply_chat_template(
                list(messages), **how, **{**answers, **variables}
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template failed: {one_line(error)}") from error


def _load(folder: Path, config: Any) -> Any:
    """Loads transformers' tokenizer, but never its wrapper of mistral-common.

    transformers picks that wrapper for a tekken.json whenever mistral-common is installed. It has
    no added vocabulary and no backend, which streaming, grammars and the server all need.
    """
    from transformers import AutoTokenizer

    tokenizer: Any
    tekken = folder / "tekken.json"
    if not tekken.is_file():
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    if (folder / "tokenizer.json").is_file() or (folder / "tokenizer_config.json").is_file():
        # The flag turns the wrapper off. It also corrects the pre-tokenizer in older Mistral
        # checkpoints' tokenizer.json, so that the tokens are those of tekken.json.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, fix_mistral_regex=True
        )
    else:
        from transformers.integrations.mistral import convert_tekken_tokenizer

        # This also derives a chat template, if mistral-common is there to write one.
        tokenizer = convert_tekken_tokenizer(str(tekken))
    # Mistral's prompts begin with <s>, which transformers' conversion of tekken.json leaves out.
    if tokenizer.bos_token_id not in (None, *tokenizer.encode("")):
        tokenizer.add_bos_token = True
    return tokenizer


@contextmanager
def _without_byte_order_marks(folder: Path) -> Iterator[str]:
    """The folder or a copy: transformers refuses a mark in JSON, and prints one in a template."""
    paths = [*tokenizer_paths(folder), *folder.glob(CONFIG)]
    if not any(path.read_bytes().startswith(BOM_UTF8) for path in paths):
        yield str(folder)
        return
    with TemporaryDirectory() as copy:
        for path in paths:
            target = Path(copy, path.relative_to(folder))
            target.parent.mkdir(exist_ok=True)
            target.write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
        yield copy
