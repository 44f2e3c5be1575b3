"""The output file: one row for each input line, appended as soon as that line has finished.

The rows are the only record of a run, so they are all that a later run needs to resume it.
"""

import fcntl
import json
import logging
import os
import secrets
import stat
import sys
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from graphfence.atomic import replace_file
from graphfence.errors import GraphfenceError, InputError, one_line
from graphfence.inference.jsonl.lines import Line
from graphfence.inference.jsonl.stamps import RunStamp, is_for_line

log = logging.getLogger(__name__)
_ROW_START = b'{"id": '

# Given the indices of lines that failed before, it returns those that would fail again unchanged.
StillInvalid = Callable[[set[int]], set[int]]


class Rows:
    """The rows of one output. With no `path` they go to standard output.

    `digests` has the digest of each input line, and `done` says which of the lines have a row.
    """

    def __init__(self, path: Path | None, stamp: RunStamp, digests: Sequence[int]) -> None:
        self.name = "standard output" if path is None else str(path)
        self._stamp, self._digests = stamp, digests
        # Only a regular file is resumed. A pipe or a device is just written.
        self._stored = path if path is not None and (path.is_file() or not path.exists()) else None
        if path is None:
            self._file = FileIO(sys.stdout.fileno(), "w", closefd=False)
        else:
            self._file = FileIO(path, "a+" if self._stored else "a")
        self._size = 0
        self.on_terminal = self._file.isatty()
        self.done = bytearray(len(digests))
        self.count = self.errors = self.cut_short = 0
        self.first_error = ""

    def add(self, line: Line, fields: Mapping[str, Any]) -> None:
        stamp = self._stamp.for_line(line.digest)
        row = {"id": line.id, "index": line.index, **fields, "stamp": stamp}
        self._write(json.dumps(row).encode() + b"\n")
        self._count(row)
        self._require_untouched()

    def resume(self, still_invalid: StillInvalid) -> None:
        """Takes in the rows of earlier runs, and removes those errors that are worth a retry.

        If the file holds anything but this run's results and errors, it is refused unchanged.
        """
        if self._stored is None:
            return
        self._lock()
        # By their line number in this file: the error rows for today's input, and all error rows.
        current: dict[int, dict[str, Any]] = {}
        failed: set[int] = set()
        text, whole_bytes = b"\n", 0
        for number, text in enumerate(self._texts(), start=1):
            row = _parse(text)
            if row is None and _is_torn(text):
                text = b"\n"
                break
            whole_bytes += len(text)
            if not text.removeprefix(BOM_UTF8).strip():
                continue
            objection = self._objection(row)
            if _is_ours(row) and "error" in row:
                failed.add(number)
                if objection is None:
                    current[number] = {"index": row["index"], "error": row["error"]}
            elif objection is None:
                self._count(row)
            else:
                raise InputError(f"line {number} of {self.name} {objection}")
        if whole_bytes < os.fstat(self._file.fileno()).st_size:
            self._file.truncate(whole_bytes)
        if not text.endswith(b"\n"):
            self._write(b"\n")
        invalid = still_invalid({row["index"] for row in current.values()})
        for number, row in current.items():
            if row["index"] in invalid:
                self._count(row)
                failed.remove(number)
        if failed:
            self._remove(failed)
        self._size = os.fstat(self._file.fileno()).st_size

    def finish(self) -> None:
        """Makes the rows durable, and checks once more that the path still leads to them."""
        if stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
            os.fsync(self._file.fileno())
        self._require_untouched()

    def close(self) -> None:
        self._file.close()

    def _objection(self, row: Any) -> str | None:
        """Why a row of the file does not answer a line of this run, and the remedy."""
        remedy = "give another --output, or remove this one"
        if not _is_ours(row):
            return f"is not a row that graphfence wrote: {remedy}"
        if foreign := self._stamp.objection(row["stamp"]):
            return f"{foreign}: {remedy}"
        index = row["index"]
        if not 0 <= index < len(self.done) or not is_for_line(row["stamp"], self._digests[index]):
            return (
                f"answers another input (its id is {one_line(repr(row.get('id')), 60)}): "
                f"{remedy}. If you edited that line, remove only its row"
            )
        return None

    def _count(self, row: Mapping[str, Any]) -> None:
        if self.done[row["index"]]:
            return
        self.done[row["index"]] = True
        self.count += 1
        self.cut_short += row.get("finish_reason") == "length"
        if "error" in row:
            self.errors += 1
            self.first_error = self.first_error or one_line(row["error"])

    def _texts(self) -> Iterator[bytes]:
        with open(os.dup(self._file.fileno()), "rb") as file:
            file.seek(0)
            yield from file

    def _remove(self, numbers: set[int]) -> None:
        """Rewrites the file without the rows at these line numbers."""
        assert self._stored is not None
        kept = (text for number, text in enumerate(self._texts(), 1) if number not in numbers)
        replace_file(self._stored, kept)
        self._file.close()
        self._file = FileIO(self._stored, "a+")
        self._lock()

    def _write(self, data: bytes) -> None:
        # The file is unbuffered, so that a kill loses no finished row.
        self._size += len(data)
        with _writing(self.name):
            while data:
                data = data[self._file.write(data) :]

    def _require_untouched(self) -> None:
        """Raises if another program has replaced, moved or written the file during this run."""
        if self._stored is None:
            return
        ours = os.fstat(self._file.fileno())
        if not self._stored.exists() or not os.path.samestat(ours, self._stored.stat()):
            # The file that we hold has every row, and would vanish when we close it.
            rescued = Path(f"{self._stored}.rescued-{secrets.token_hex(3)}")
            with _writing(f"{rescued}, to save the rows after {self.name} was replaced"):
                replace_file(rescued, self._texts())
            raise GraphfenceError(
                f"{self.name} was replaced or removed during the run. All {self.count:,} finished "
                f"rows are in {rescued}: move it to {self.name}, and run the command again"
            )
        if ours.st_size != self._size:
            raise GraphfenceError(
                f"another program wrote to {self.name} during the run: run the command again, "
                "which adds the rows that it lacks"
            )

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another run is writing {self.name}: wait for it, or end it"
            ) from None
        except OSError as error:
            # Some network file systems have no locks. A second writer then shows in the size.
            log.debug("%s cannot be locked: %s", self.name, error.strerror)


@contextmanager
def open_rows(
    path: Path | None, stamp: RunStamp, digests: Sequence[int], still_invalid: StillInvalid
) -> Iterator[Rows]:
    with _writing(path or "standard output"):
        rows = Rows(path, stamp, digests)
    with closing(rows):
        with _writing(rows.name):
            rows.resume(still_invalid)
        yield rows
        with _writing(rows.name):
            rows.finish()


@contextmanager
def _writing(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GraphfenceError(f"could not write {one_line(name)}: {error.strerror}") from error


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text.removeprefix(BOM_UTF8).decode())
    except (ValueError, RecursionError):
        return None


def _is_ours(row: Any) -> bool:
    is_object = isinstance(row, dict)
    return is_object and type(row.get("index")) is int and isinstance(row.get("stamp"), str)


def _is_torn(text: bytes) -> bool:
    """Whether this is a last row whose write was cut short. A power cut can leave zeros."""
    start = text.rstrip(b"\0")[: len(_ROW_START)]
    return not text.endswith(b"\n") and _ROW_START.startswith(start)
