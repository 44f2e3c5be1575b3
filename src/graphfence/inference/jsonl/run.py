"""Gives every line that has no row yet its row."""

import logging
import time
from array import array
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from graphfence.errors import InputError
from graphfence.inference.engine.engine import Engine
from graphfence.inference.engine.generation import Generation
from graphfence.inference.engine.model import RequestBuilder
from graphfence.inference.engine.progress_bar import progress_bar
from graphfence.inference.engine.running import as_they_end
from graphfence.inference.jsonl.lines import Input, Line, open_input
from graphfence.inference.jsonl.rows import Rows, open_rows
from graphfence.inference.jsonl.stamps import find_origin

log = logging.getLogger(__name__)


def run_file(
    call: RequestBuilder, source: Path, target: Path | None
) -> tuple[Rows, int, float, float]:
    """The rows, and this run's new tokens, the seconds that they took, and the tokens a step."""
    model = call.model
    with suppress(OSError):
        if target is not None and target.is_file() and target.samefile(source):
            raise InputError("--input and --output are the same file: give another --output")
    given = {**call.settings, **({} if call.system is None else {"system": call.system})}
    origin = find_origin(model.checkpoint, model.options, given)
    with open_input(source) as lines, open_rows(target, origin, _survey(lines)) as rows:
        left = len(rows.done) - rows.count
        if rows.count and left:
            log.warning("%s has %d of the %d rows: resuming", target, rows.count, len(rows.done))
        # The other ranks of a job wait for this one's engine, whether or not there is work.
        if not left and not model.in_job:
            return rows, 0, 0.0, 1.0
        with closing(model.start(leads=True)) as engine:
            began = time.perf_counter()
            tokens = _run_lines(engine, call, lines, rows)
            return rows, tokens, time.perf_counter() - began, engine.statistics().tokens_per_step


def _survey(lines: Input) -> array:
    """Each line's digest."""
    digests, ids = array("I"), array("q")
    for line in lines:
        digests.append(line.digest)
        ids.append(hash(repr(line.id)))
    ordered = np.frombuffer(ids, np.int64)
    ordered.sort()
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if len(repeated):
        name = next(line.id for line in lines if hash(repr(line.id)) == repeated[0])
        log.warning(
            "%s repeats ids, such as %.60r: `index` tells their rows apart", lines.path, name
        )
    return digests


def _run_lines(engine: Engine, call: RequestBuilder, lines: Input, rows: Rows) -> int:
    """Counts the new tokens. A failure that is not a line's own is raised, and leaves no row."""
    running: dict[Generation, Line] = {}
    tokens = 0

    def add(line: Line, result: dict[str, Any]) -> None:
        rows.add(line, result)
        advance(1)

    def generations() -> Iterator[Generation]:
        for line in islice(lines, len(rows.done)):
            if rows.done[line.index]:
                continue
            try:
                generation = call.model.begin(call.request(*line.prompt_and_settings(), line.index))
            except InputError as error:
                add(line, {"error": f"line {line.number}: {error}"})
            else:
                running[generation] = line
                yield generation

    with progress_bar(0 if rows.on_terminal else len(rows.done), rows.count) as advance:
        for generation in as_they_end(engine, generations()):
            line = running.pop(generation)
            if isinstance(generation.error, InputError):
                add(line, {"error": f"line {line.number}: {generation.error}"})
            elif generation.error is not None:
                raise generation.error
            else:
                output = generation.output()
                add(line, {field.name: getattr(output, field.name) for field in fields(output)})
                tokens += len(output.token_ids)
    if rows.count < len(rows.done):
        raise InputError(f"{lines.path} became shorter during the run: run the command again")
    return tokens
