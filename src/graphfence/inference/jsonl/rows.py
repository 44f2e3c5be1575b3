"""The output: a row for each line, added as it ends. The rows are all that a resumed run needs."""

import fcntl
import json
import logging
import os
import stat
import sys
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from graphfence.errors import GraphfenceError, InputError, one_line
from graphfence.inference.jsonl.lines import Line
from graphfence.inference.jsonl.stamps import Origin

log = logging.getLogger(__name__)
_ROW_START = b'{"id": '


class Rows:
    """`digests` has one for each line of the input, and `done` says which of them have a row."""

    def __init__(self, name: str, file: FileIO, origin: Origin, digests: Sequence[int]) -> None:
        self.name, self._file, self._origin, self._digests = name, file, origin, digests
        self.done = bytearray(len(digests))
        self.count = self.errors = 0
        self.first_error = ""
        self.on_terminal = file.isatty()

    def add(self, line: Line, fields: Mapping[str, Any]) -> None:
        stamp = self._origin.stamp(line.digest)
        row = {"id": line.id, "index": line.index, **fields, "stamp": stamp}
        self._write(json.dumps(row).encode() + b"\n")
        self._note(row)

    def resume(self) -> None:
        """Takes in the rows that are there. The file is changed only if all are this run's."""
        with open(os.dup(self._file.fileno()), "rb") as earlier:
            earlier.seek(0)
            text = b"\n"
            for number, text in enumerate(earlier, start=1):
                row = _parse(text)
                if row is None and _is_torn(text):
                    self._file.truncate(earlier.tell() - len(text))
                    return
                if text.strip():
                    self._check(number, row)
                    self._note(row)
        if not text.endswith(b"\n"):
            self._write(b"\n")

    def _check(self, number: int, row: Any) -> None:
        index, stamp = (row.get("index"), row.get("stamp")) if isinstance(row, dict) else (0, None)
        remedy = "give another --output, or remove this one"
        if type(index) is not int or not isinstance(stamp, str):
            objection = "is not a row that graphfence wrote"
        elif foreign := self._origin.objection(stamp):
            objection = foreign
        elif not 0 <= index < len(self.done) or stamp != self._origin.stamp(self._digests[index]):
            objection = f"answers another input (its id is {one_line(repr(row.get('id')), 60)})"
            remedy += ". If you mended that line, remove only its row"
        else:
            return
        raise InputError(f"line {number} of {self.name} {objection}: {remedy}")

    def _note(self, row: Any) -> None:
        if self.done[row["index"]]:
            return
        self.done[row["index"]] = True
        self.count += 1
        if "error" in row:
            self.errors += 1
            self.first_error = self.first_error or one_line(row["error"])

    def _write(self, data: bytes) -> None:
        # Unbuffered, so that a kill loses no row that has ended.
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise _cannot_write(self.name, error) from error


@contextmanager
def open_rows(path: Path | None, origin: Origin, digests: Sequence[int]) -> Iterator[Rows]:
    """No path is standard output. That, a pipe and a device are only written."""
    name = "standard output" if path is None else str(path)
    stored = path is not None and (path.is_file() or not path.exists())
    try:
        if path is None:
            file = FileIO(sys.stdout.fileno(), "w", closefd=False)
        else:
            file = FileIO(path, "a+" if stored else "a")
    except OSError as error:
        raise _cannot_write(name, error) from error
    with file:
        rows = Rows(name, file, origin, digests)
        if stored:
            _lock(name, file)
            rows.resume()
        yield rows
        try:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                os.fsync(file.fileno())
        except OSError as error:
            raise _cannot_write(name, error) from error


def _lock(name: str, file: FileIO) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"another run is writing {name}: wait for it, or end it") from None
    except OSError as error:
        log.warning("%s cannot be locked (%s): start no second run on it", name, error.strerror)


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text.removeprefix(BOM_UTF8).decode())
    except (ValueError, RecursionError):
        return None


def _is_torn(text: bytes) -> bool:
    """Whether it is a last row whose write was cut short. A power cut can leave zeros."""
    start = text.rstrip(b"\0")[: len(_ROW_START)]
    return not text.endswith(b"\n") and _ROW_START.startswith(start)


def _cannot_write(name: str, error: OSError) -> GraphfenceError:
    return GraphfenceError(f"could not write {one_line(name)}: {error.strerror}")
