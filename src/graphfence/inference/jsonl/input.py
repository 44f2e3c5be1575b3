"""The input file. It is read as the engine needs lines, so edits during a run must be noticed."""

import io
import json
import logging
import os
import shutil
import sys
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np

from graphfence.errors import GraphfenceError, InputError, one_line
from graphfence.inference.jsonl.lines import Line, read_lines

log = logging.getLogger(__name__)


class Input:
    """Each iteration starts from the first line, and ends early if the file has been edited.

    `digests` has the digest of each line as the run found it. `path` is the file to watch for
    edits, or None if `file` is our own copy of a pipe.
    """

    def __init__(self, name: str, file: IO[bytes], path: Path | None) -> None:
        self._name, self._file, self._path = name, _as_text(file), path
        self._version, self._edited = self._current_version(), False
        self.digests, ids = array("I"), array("q")
        for line in read_lines(self._file, name):
            self.digests.append(line.digest)
            ids.append(hash(repr(line.id)))
        self._note_repeated(ids)

    def __iter__(self) -> Iterator[Line]:
        try:
            for line, digest in zip_longest(read_lines(self._file, self._name), self.digests):
                if line is None or line.digest != digest or self._is_edited():
                    self._edited = True
                    return
                yield line
        except InputError:
            # The same file could be read at the start.
            self._edited = True

    def require_unedited(self) -> None:
        if self._is_edited():
            raise GraphfenceError(
                f"{self._name} changed during the run, so the run stopped. The finished rows are "
                "kept: run the command again to go on"
            )

    def _is_edited(self) -> bool:
        """Whether the path now holds other lines. A save that changes no line does not count."""
        version = self._current_version()
        if not self._edited and self._path is not None and version not in (None, self._version):
            self._version = version
            try:
                with open(self._path, "rb") as file:
                    now = array("I", (line.digest for line in read_lines(_as_text(file), "")))
                self._edited = now != self.digests
            except (OSError, InputError):
                self._edited = True
        return self._edited

    def _current_version(self) -> tuple[int, ...] | None:
        """None if the file was moved or removed, which does no harm while we hold it open."""
        try:
            status = None if self._path is None else os.stat(self._path)
        except OSError:
            return None
        return status and (status.st_ino, status.st_size, status.st_ctime_ns)

    def _note_repeated(self, ids: array) -> None:
        ordered = np.frombuffer(ids, np.int64)
        ordered.sort()
        for repeated in ordered[1:][ordered[1:] == ordered[:-1]][:1]:
            name = next((line.id for line in self if hash(repr(line.id)) == repeated), None)
            log.warning(
                "%s repeats ids, such as %.60r: `index` tells their rows apart", self._name, name
            )


@contextmanager
def open_input(path: Path | None) -> Iterator[Input]:
    """A `path` of None is standard input."""
    name = "standard input" if path is None else one_line(path)
    with ExitStack() as files:
        try:
            file: IO[bytes] = files.enter_context(open(path, "rb")) if path else sys.stdin.buffer
            if path is None or not file.seekable():
                # A pipe is copied, because the lines are read twice: to resume, and to run.
                pipe, file, path = file, files.enter_context(TemporaryFile()), None
                shutil.copyfileobj(pipe, file)
                file.seek(0)
            lines = Input(name, file, path)
        except OSError as error:
            raise InputError(f"could not read {name}: {error.strerror}") from error
        yield lines


def _as_text(file: IO[bytes]) -> IO[str]:
    return io.TextIOWrapper(file, json.detect_encoding(file.read(4)), errors="surrogateescape")
