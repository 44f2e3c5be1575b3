"""Parses the lines of an input file, each of which is a JSON object with a prompt."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from reprlib import repr as brief
from typing import IO, Any

from graphfence.errors import InputError, one_line
from graphfence.inference.jsonl.openai_batch import from_batch_line, is_batch_line
from graphfence.inference.jsonl.stamps import digest
from graphfence.inference.text.prompts import is_conversation

MAX_LINE_CHARACTERS = 32_000_000


@dataclass(frozen=True, slots=True)
class Line:
    """`number` counts all lines from 1, and `index` counts those that are not blank from 0."""

    number: int
    index: int
    id: str | int
    # It is taken over the parsed fields, so saving the file with other spacing does not change it.
    digest: int
    fields: dict[str, Any] = field(default_factory=dict)
    # Why the line could not be parsed, if it could not.
    mistake: str | None = None

    def prompt_and_settings(self) -> tuple[Any, dict[str, Any]]:
        if self.mistake is not None:
            raise InputError(self.mistake)
        if not is_batch_line(self.fields):
            settings = {name: value for name, value in self.fields.items() if name != "id"}
        elif isinstance(body := self.fields["body"], dict):
            settings = from_batch_line(self.fields, _normalized(body))
        else:
            raise InputError(f'"body" is {brief(body)}, but must be a JSON object')
        prompt, messages = settings.pop("prompt", None), settings.pop("messages", None)
        if (prompt is None) == (messages is None):
            raise InputError('give either "prompt" or "messages"')
        if prompt is None and not is_conversation(messages):
            raise InputError('"messages" must be a list of {"role": ..., "content": ...}')
        return (messages if prompt is None else prompt), settings


def read_lines(file: IO[str], name: str) -> Iterator[Line]:
    """The lines that are not blank, from the start of the file."""
    index = 0
    try:
        for number, text in enumerate(_texts(file), start=1):
            # Files that were joined keep each one's byte-order mark.
            if not (text := text.strip().removeprefix("\ufeff").lstrip()):
                continue
            if index == 0 and _starts_a_document(text):
                raise InputError(
                    f"{name} starts like one JSON document: put each object on a line of its "
                    "own, with no list around them"
                )
            yield _parse(number, index, text)
            index += 1
    except (OSError, UnicodeError) as error:
        raise InputError(f"could not read {name}: {one_line(error)}") from error


def _texts(file: IO[str]) -> Iterator[str]:
    """Each line's text. Of a line that is over the limit, only enough is kept to show that."""
    file.seek(0)
    while text := file.readline(MAX_LINE_CHARACTERS + 1):
        rest = text
        while len(rest) > MAX_LINE_CHARACTERS and not rest.endswith("\n"):
            rest = file.readline(MAX_LINE_CHARACTERS + 1)
        yield text


def _starts_a_document(text: str) -> bool:
    return text in ("[", "{") or text[:100].replace(" ", "").startswith("[{")


def _parse(number: int, index: int, text: str) -> Line:
    try:
        fields = _fields(text)
        text = json.dumps(sorted(fields.items()))
        name = fields.get("id", number)
        if is_batch_line(fields):
            name = fields.get("custom_id", name)
        if type(name) in (str, int):
            return Line(number, index, name, _digest(name, text), fields)
        mistake = f"the id is {brief(name)}, but must be text or a whole number"
    except InputError as error:
        mistake = str(error)
    except (ValueError, RecursionError):
        mistake = "the JSON is nested too deeply, or a number is too long"
    return Line(number, index, number, _digest(number, text), mistake=mistake)


def _digest(name: object, text: str) -> int:
    return digest(f"{name} {text}".encode(errors="surrogatepass"))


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
    return _normalized(fields)


def _normalized(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A data frame writes null for a gap, and the whole numbers of such a column as 5.0."""
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in fields.items()
        if value is not None
    }
