"""Runs each line of an input file that has no row in the output yet."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.engine.engine import Engine
from graphfence.inference.engine.generation import Generation
from graphfence.inference.engine.model import RequestBuilder
from graphfence.inference.engine.progress_bar import progress_bar
from graphfence.inference.engine.running import as_they_end, fail_incomplete_json, result_fields
from graphfence.inference.jsonl.input import Input, open_input
from graphfence.inference.jsonl.lines import Line
from graphfence.inference.jsonl.rows import Rows, open_rows
from graphfence.inference.jsonl.stamps import run_stamp

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class FileRun:
    """`rows` counts earlier runs' rows too. The other fields describe this run alone."""

    rows: Rows
    new_tokens: int = 0
    seconds: float = 0.0
    tokens_per_step: float = 1.0


def run_file(builder: RequestBuilder, source: Path | None, target: Path | None) -> FileRun:
    """A `source` of None is standard input, and a `target` of None is standard output."""
    model = builder.model
    given = {**builder.settings, **({} if builder.system is None else {"system": builder.system})}
    if model.generation_overrides:
        given["generation_config"] = model.generation_overrides
    given |= {} if model.chat_template is None else {"chat_template": model.chat_template}
    with open_input(source) as lines:
        stamp = run_stamp(model.checkpoint, model.options, given)
        still_invalid = partial(_still_invalid, builder, lines)
        with open_rows(target, stamp, lines.digests, still_invalid) as rows:
            left = len(rows.done) - rows.count
            if rows.count and left:
                log.warning(
                    "%s has %d of the %d rows: resuming", target, rows.count, len(rows.done)
                )
            # Under torchrun the other ranks wait for this one's engine, even if there is no work.
            if not left and not model.in_job:
                return FileRun(rows)
            with closing(model.start(leads=True)) as engine:
                began = time.perf_counter()
                tokens = _run_lines(engine, builder, lines, rows)
                seconds = time.perf_counter() - began
                return FileRun(rows, tokens, seconds, engine.statistics().tokens_per_step)


def _begin(builder: RequestBuilder, line: Line) -> Generation:
    prompt, settings = line.prompt_and_settings()
    return builder.model.begin(builder.request(prompt, settings, line.index))


def _still_invalid(builder: RequestBuilder, lines: Input, failed: set[int]) -> set[int]:
    """Those of the failed lines that are refused before they run, so that no retry can help."""
    invalid = set()
    for line in lines if failed else ():
        if line.index in failed:
            try:
                _begin(builder, line)
            except InputError:
                invalid.add(line.index)
    return invalid


def _run_lines(engine: Engine, builder: RequestBuilder, lines: Input, rows: Rows) -> int:
    """Returns the number of new tokens. A failure that is no line's own is raised, with no row."""
    running: dict[Generation, Line] = {}
    tokens = 0

    def add(line: Line, result: dict[str, Any]) -> None:
        if "error" in result:
            result["error"] = f"line {line.number}: {result['error']}"
        rows.add(line, result)
        advance(1)

    def generations() -> Iterator[Generation]:
        for line in lines:
            if rows.done[line.index]:
                continue
            try:
                generation = _begin(builder, line)
            except InputError as error:
                add(line, {"error": str(error)})
            else:
                running[generation] = line
                yield generation

    with progress_bar(0 if rows.on_terminal else len(rows.done), rows.count) as advance:
        for generation in as_they_end(engine, generations()):
            line = running.pop(generation)
            fail_incomplete_json(generation, limit_name="max_new_tokens on this line")
            if generation.error is not None and not isinstance(generation.error, InputError):
                raise generation.error
            add(line, result_fields(generation))
            tokens += len(generation.token_ids)
    # An edit only stops new lines from starting, so the lines that were running have their rows.
    lines.require_unedited()
    return tokens
