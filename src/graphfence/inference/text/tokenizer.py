"""A checkpoint's tokenizer and chat template, behind one interface."""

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

# Longer text is refused unread, since tokenizing takes a second or two for a million characters.
MAX_CHARACTERS = 1_000_000
MAX_CHARACTERS_PER_TOKEN = 16
MAX_TEMPLATE_BYTES = 2**20

_OTHER_FILES = ("*token*.json", "merges.txt", "*.jinja", "additional_chat_templates/*.jinja")
# The arguments of `apply_chat_template` that say what to render. The rest say how, or with what.
_TEMPLATE_ARGUMENTS = {"tools", "documents", "add_generation_prompt", "continue_final_message"}


class Tokenizer(Hashable, Protocol):
    """Any thread may use it, and encoding releases the GIL."""

    # transformers' own object, or None for a `random:` model.
    pretrained: Any
    # The tokenizers library's object, or None if the tokenizer does not use that library.
    backend: Any
    # The tokens that are matched whole before the vocabulary is, by their text.
    added_tokens: Mapping[str, int]
    # The added tokens that `decode` leaves out.
    special_tokens: Mapping[str, int]
    # The text of the chat template, or of all of them if there are several. "" if there is none.
    template_source: str

    def encode(self, text: str, adds_special_tokens: bool = True) -> list[int]: ...

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        """Runs the chat template as it is. A prompt is made by `ChatFormat.encode` instead."""

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        """Refuses the names that are options of transformers, and not variables of a template."""

    def decode(self, tokens: Sequence[int], keeps_special_tokens: bool = False) -> str: ...

    def stream(self, keeps_special_tokens: bool = False, continues: bool = False) -> TextStream:
        """A stream that `continues` other text keeps the space before its first word."""


class PromptTooLongError(InputError):
    """A prompt that does not fit the context. A client can shorten it and try again."""


def check_prompt_text(text: str, context: int) -> None:
    most = max(MAX_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * context)
    if len(text) > most:
        raise PromptTooLongError(
            f"a prompt has {len(text):,} characters, but the limit is {most:,}, "
            f"and this model's context is {context} tokens: shorten it"
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"a prompt is not UTF-8 at character {error.start}") from error


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    files = checkpoint.tokenizer_files
    return files is None or any(map(files.has, VOCABULARY_FILES))


def open_tokenizer(checkpoint: Checkpoint, chat_template: str | None = None) -> Tokenizer | None:
    """None for a checkpoint that comes without one, which then takes only token ids.

    `chat_template` is the text of a template to use in place of the checkpoint's.
    """
    is_random = checkpoint.files is None or checkpoint.tokenizer_files is None
    if chat_template is not None and (is_random or not has_tokenizer(checkpoint)):
        raise InputError(f"--chat-template needs a tokenizer, and {checkpoint.name} has none")
    if checkpoint.files is None or checkpoint.tokenizer_files is None:
        return _Bytes()
    if not has_tokenizer(checkpoint):
        return None
    config, _ = read_config(checkpoint.files.read_json(CONFIG) or {})
    # transformers chooses some tokenizers' class by the model's name.
    config.name_or_path = checkpoint.tokenizer_files.name
    return PretrainedTokenizer(_open(checkpoint.tokenizer_files, config), chat_template)


def read_chat_template(path: Path) -> str:
    """Reads the file of `--chat-template`, and checks that it is a Jinja template."""
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(data) > MAX_TEMPLATE_BYTES:
            raise InputError(f"--chat-template {path} has more than {MAX_TEMPLATE_BYTES:,} bytes")
        text = data.decode("utf-8-sig")
        # With no conversation this only compiles it.
        render_jinja_template([], chat_template=text)
    except OSError as error:
        raise InputError(
            f"--chat-template {one_line(path)} cannot be read: {error.strerror}"
        ) from error
    except UnicodeDecodeError as error:
        raise InputError(f"--chat-template {path} is not UTF-8: save it as that") from error
    except TemplateSyntaxError as error:
        raise InputError(f"--chat-template {path}, line {error.lineno}: {error.message}") from error
    if "messages" not in text or text.lstrip().startswith(('{"', "{\n", "{\r")):
        raise InputError(f"--chat-template {path} is not a Jinja template that reads `messages`")
    return text


def tokenizer_paths(folder: Path) -> list[Path]:
    patterns = (*VOCABULARY_FILES, *_OTHER_FILES)
    return sorted({path for name in patterns for path in folder.glob(name) if path.is_file()})


class _Bytes:
    """The tokenizer of a `random:` model: a token is a byte of UTF-8."""

    pretrained = backend = None
    added_tokens: Mapping[str, int] = {}
    special_tokens: Mapping[str, int] = {}
    template_source = ""

    def encode(self, text: str, adds_special_tokens: bool = True) -> list[int]:
        return list(text.encode())

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        raise InputError("a random: model has no chat template")

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        """With no template, no name is reserved."""

    def decode(self, tokens: Sequence[int], keeps_special_tokens: bool = False) -> str:
        return bytes(token % 256 for token in tokens).decode(errors="replace")

    def stream(self, keeps_special_tokens: bool = False, continues: bool = False) -> TextStream:
        return ByteStream()


class PretrainedTokenizer:
    def __init__(self, pretrained: Any, chat_template: str | None = None) -> None:
        self.pretrained = pretrained
        if chat_template is not None:
            pretrained.chat_template = chat_template
        templates = pretrained.chat_template or ""
        self.template_source = "".join(
            templates.values() if isinstance(templates, dict) else [templates]
        )
        self.backend = getattr(pretrained, "backend_tokenizer", None)
        self.added_tokens: Mapping[str, int] = pretrained.get_added_vocab()
        self.special_tokens: Mapping[str, int] = self._find_special_tokens()
        self._skipped = frozenset(self.special_tokens.values())
        self._byte_tokens = self._find_byte_tokens()
        self._anchor = self.encode("a", adds_special_tokens=False)[-1:]
        arguments = inspect.signature(pretrained.apply_chat_template).parameters
        self._reserved = {*arguments, "messages", "conversations"} - _TEMPLATE_ARGUMENTS

    def encode(self, text: str, adds_special_tokens: bool = True) -> list[int]:
        # Unless it is told not to, transformers warns of text past its own idea of the context.
        return self.pretrained.encode(text, add_special_tokens=adds_special_tokens, verbose=False)

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        answers = {"add_generation_prompt": not variables.get("continue_final_message")}
        try:
            return self.pretrained.apply_chat_template(
                list(messages), tokenize=False, **{**answers, **variables}
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(f"the chat template failed: {one_line(error)}") from error

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        if reserved := self._reserved & variables.keys():
            raise InputError(f"chat_template_kwargs cannot set {min(reserved)}: leave it out")

    def decode(self, tokens: Sequence[int], keeps_special_tokens: bool = False) -> str:
        return self.pretrained.decode(
            list(tokens),
            skip_special_tokens=not keeps_special_tokens,
            clean_up_tokenization_spaces=False,
        )

    def stream(self, keeps_special_tokens: bool = False, continues: bool = False) -> TextStream:
        return TokenStream(
            lambda tokens: self.decode(tokens, keeps_special_tokens),
            self.backend,
            skipped=frozenset() if keeps_special_tokens else self._skipped,
            byte_tokens=self._byte_tokens,
            anchor=self._anchor,
            continues=continues,
        )

    def _find_special_tokens(self) -> dict[str, int]:
        if self.backend is None:
            tokens = self.pretrained.all_special_ids
            return dict(zip(self.pretrained.convert_ids_to_tokens(tokens), tokens, strict=True))
        added = self.backend.get_added_tokens_decoder()
        return {entry.content: token for token, entry in added.items() if entry.special}

    def _find_byte_tokens(self) -> dict[int, int]:
        """SentencePiece's tokens for the bytes from 0x80 on, with the byte of each."""
        names = {byte: f"<0x{byte:02X}>" for byte in range(0x80, 0x100)}
        tokens = {self.pretrained.convert_tokens_to_ids(name): byte for byte, name in names.items()}
        return {
            token: byte
            for token, byte in tokens.items()
            if token is not None and self.pretrained.convert_ids_to_tokens(token) == names[byte]
        }


def _open(files: ModelFiles, config: Any) -> Any:
    try:
        with _without_byte_order_marks(files.folder) as folder:
            pretrained = _load(Path(folder), config)
        # The first call turns off a file's padding and truncation. That is a write, which would
        # fail if another thread were encoding.
        pretrained.encode("")
    except Exception as error:  # the tokenizers library raises plain Exception
        reason = one_line(error)
        raise InputError(f"the tokenizer in {files.folder} cannot be read: {reason}") from error
    return pretrained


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
    """Yields the folder, or a copy of it without byte order marks.

    transformers refuses such a mark in a JSON file, and would print one in a template.
    """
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
