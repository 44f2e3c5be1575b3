"""The input: a JSON object on each line, read as needed."""

import io
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from reprlib import repr as brief
from tempfile import TemporaryFile
from typing import IO, Any

from graphfence.errors import InputError, one_line
from graphfence.inference.jsonl.stamps import digest
from graphfence.inference.text.prompts import is_conversation

MAX_LINE_CHARACTERS = 32_000_000


@dataclass(frozen=True, slots=True)
class Line:
    """`number` counts all lines from 1, and `index` those that are not blank from 0."""

    number: int
    index: int
    # Its fields in one spelling, so that saving the file anew leaves its digest.
    text: str
    id: str | int
    fields: dict[str, Any] = field(default_factory=dict)
    # Why it cannot be run, if it cannot.
    mistake: str | None = None

    @property
    def digest(self) -> int:
        return digest(f"{self.id} {self.text}".encode(errors="surrogatepass"))

    def prompt_and_settings(self) -> tuple[Any, dict[str, Any]]:
        if self.mistake is not None:
            raise InputError(self.mistake)
        settings = {name: value for name, value in self.fields.items() if name != "id"}
        prompt, messages = settings.pop("prompt", None), settings.pop("messages", None)
        if (prompt is None) == (messages is None):
            raise InputError('give either "prompt" or "messages"')
        if prompt is None and not is_conversation(messages):
            raise InputError('"messages" must be a list of {"role": ..., "content": ...}')
        return (messages if prompt is None else prompt), settings


class Input:
    """Each iteration starts from the first line."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        encoding = json.detect_encoding(file.read(4))
        self._file = io.TextIOWrapper(file, encoding, errors="surrogateescape")

    def __iter__(self) -> Iterator[Line]:
        index = 0
        try:
            for number, text in enumerate(self._texts(), start=1):
                # Files that were joined keep each one's byte-order mark.
                if not (text := text.strip().removeprefix("\ufeff").lstrip()):
                    continue
                if index == 0 and _starts_a_document(text):
                    raise InputError(
                        f"{self.path} starts like one JSON document: put each object on a line "
                        "of its own, with no list around them"
                    )
                yield _parse(number, index, text)
                index += 1
        except (OSError, UnicodeError) as error:
            raise InputError(f"could not read {self.path}: {one_line(error)}") from error

    def _texts(self) -> Iterator[str]:
        self._file.seek(0)
        while text := self._file.readline(MAX_LINE_CHARACTERS + 1):
            rest = text
            while len(rest) > MAX_LINE_CHARACTERS and not rest.endswith("\n"):
                rest = self._file.readline(MAX_LINE_CHARACTERS + 1)
            yield text


@contextmanager
def open_input(path: Path) -> Iterator[Input]:
    with ExitStack() as files:
        try:
            file: IO[bytes] = files.enter_context(open(path, "rb"))
            if not file.seekable():
                # It is read twice: first to compare it with the results so far.
                pipe, file = file, files.enter_context(TemporaryFile())
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            lines = Input(path, file)
        except OSError as error:
            raise InputError(f"could not read {one_line(path)}: {error.strerror}") from error
        yield lines


def _starts_a_document(text: str) -> bool:
    return text in ("[", "{") or text[:100].replace(" ", "").startswith("[{")


def _parse(number: int, index: int, text: str) -> Line:
    try:
        fields = _fields(text)
        text = json.dumps(sorted(fields.items()))
    except InputError as error:
        return Line(number, index, text, number, mistake=str(error))
    except (ValueError, RecursionError):
        mistake = "the JSON is nested too deeply, or a number is too long"
        return Line(number, index, text, number, mistake=mistake)
    name = fields.get("id", number)
    if type(name) not in (str, int):
        mistake = f"the id is {brief(name)}, but must be text or a whole number"
        return Line(number, index, text, number, mistake=mistake)
    return Line(number, index, text, name, fields)


def _fields(text: str) -> dict[str, Any]:
    if len(text) > MAX_LINE_CHARACTERS:
        raise InputError(f"a line holds at most {MAX_LINE_CHARACTERS:,} characters")
    try:
        text.encode()
        fields = json.loads(text)
    except UnicodeEncodeError as error:
        raise InputError(f"character {error.start + 1} is not UTF-8: save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise InputError(f"not JSON at character {error.pos + 1}: {error.msg}") from None
    if not isinstance(fields, dict):
        raise InputError('not a JSON object: write {"prompt": ...}')
    # A table writes null for a gap, and whole numbers in such a column as 5.0.
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in fields.items()
        if value is not None
    }
