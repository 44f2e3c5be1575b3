"""The settings of a request, as flags."""

import json
import logging
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from graphfence.cli import options as shared
from graphfence.errors import InputError, one_line

log = logging.getLogger(__name__)
_JSON = ("json_schema", "chat_template_kwargs", "logit_bias")


@dataclass(frozen=True, slots=True)
class SettingFlags:
    system: Annotated[str | None, typer.Option(help="A system message to put first.")] = None
    chat_template_kwargs: Annotated[
        str | None,
        typer.Option(help="Variables of the chat template, or a file of them.", metavar="JSON"),
    ] = None
    max_new_tokens: Annotated[int | None, typer.Option(help="The most tokens to add.")] = None
    min_new_tokens: Annotated[
        int | None, typer.Option(help="Choose no end token before so many new tokens.")
    ] = None
    stop: Annotated[
        list[str] | None, typer.Option(help="Text to end before. It may be repeated.")
    ] = None
    stop_token_ids: Annotated[
        list[int] | None, typer.Option(help="A token to end with. It may be repeated.")
    ] = None
    ignore_eos: Annotated[bool, typer.Option("--ignore-eos", help="Go on after an end token.")] = (
        False
    )
    json_schema: Annotated[
        str | None,
        typer.Option(help="A schema that the text must fit, or its file.", metavar="JSON"),
    ] = None
    temperature: shared.TemperatureOption = None
    top_k: shared.TopKOption = None
    top_p: shared.TopPOption = None
    min_p: Annotated[
        float | None,
        typer.Option(help="Draw from tokens with this share of the best one's probability."),
    ] = None
    seed: Annotated[int | None, typer.Option(help="The same seed draws the same tokens.")] = None
    repetition_penalty: Annotated[
        float | None, typer.Option(help="Divides the logits of tokens seen so far. 1: none.")
    ] = None
    presence_penalty: Annotated[
        float | None, typer.Option(help="Taken from the logit of a token that was generated.")
    ] = None
    frequency_penalty: Annotated[
        float | None,
        typer.Option(help="Taken from a token's logit for each time it was generated."),
    ] = None
    logit_bias: Annotated[
        str | None, typer.Option(help='Added to logits, by token id: {"13": -100}.', metavar="JSON")
    ] = None

    def paths(self) -> dict[str, list[str]]:
        """The files that the flags name, by flag."""
        values = {name: getattr(self, name) for name in _JSON}
        return {_flag(name): [v] for name, v in values.items() if v and not _is_inline(v)}

    def settings(self) -> dict[str, Any]:
        """The settings that were given. A system message is no setting, but implies `chat`."""
        given = {
            name: _json(name, value) if name in _JSON else value
            for name, value in asdict(self).items()
            if value is not None and value is not False
        }
        if given.pop("system", None) is not None:
            given["chat"] = True
        if any("\\n" in string for string in self.stop or ()):
            log.warning("--stop has a backslash and an n: for a new line, write $'\\n'")
        return given


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _is_inline(value: str) -> bool:
    return value.lstrip().startswith(("{", "["))


def _json(name: str, value: str) -> Any:
    flag = _flag(name)
    try:
        text = value if _is_inline(value) else Path(os.path.expanduser(value)).read_bytes()
    except OSError as error:
        raise InputError(
            f"{flag} takes a JSON object or its file, not {one_line(value, 80)!r}: {error.strerror}"
        ) from None
    return parse_object(flag, text)


def parse_object(flag: str, text: str | bytes) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except ValueError as error:
        raise InputError(f"{flag} is not JSON: {one_line(error)}") from None
    except RecursionError:
        raise InputError(f"{flag} is nested too deeply") from None
    if not isinstance(parsed, dict):
        raise InputError(f"{flag} takes a JSON object, in braces")
    return parsed
