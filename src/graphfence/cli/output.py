"""How every command hands over its result: printed first, then to files, whole or not at all."""

import errno
import json
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from graphfence.distributed.launch.rank import is_first_rank
from graphfence.errors import GraphfenceError, InputError, one_line

SCHEMA = 1


def writable(path: Path | None) -> Path | None:
    """Refuses a file that cannot be written before the work is done, not after."""
    if path is None:
        return None
    path = Path(os.path.expanduser(path))
    try:
        if _is_stream(path):
            needed = [path]
        else:
            needed = [Path(os.path.realpath(path)).parent, *([path] if path.exists() else [])]
    except OSError as error:
        raise InputError(_cannot_write(path, error)) from None
    for each in needed:
        if not os.access(each, os.W_OK):
            raise InputError(f"{one_line(each)} does not exist or is not writable")
    return path


JsonOption = Annotated[
    Path | None,
    typer.Option(
        "--json", dir_okay=False, callback=writable, help="Also write the result to this file."
    ),
]


def json_text(fields: Mapping[str, Any]) -> str:
    return json.dumps({"schema": SCHEMA, **fields}, indent=2) + "\n"


def deliver(text: str, *files: tuple[Path | None, Callable[[], str]]) -> None:
    """On the first rank, prints `text`, then renders and writes each file that has a path.

    One failure stops nothing else. All of them are raised at the end, in one line.
    """
    if not is_first_rank():
        return
    failures = []
    try:
        _print(text)
    except BrokenPipeError:
        pass  # the reader, such as `head`, has all that it wanted
    except OSError as error:
        failures.append(_cannot_write("standard output", error))
    for path, render in files:
        try:
            if path is not None:
                write_whole(path, render())
        except GraphfenceError as error:
            failures.append(str(error))
    if failures:
        raise GraphfenceError("; ".join(failures))


def print_pieces(pieces: Iterable[str], to_the_end: bool = False) -> None:
    """A line, as it comes. When its reader has left, the command ends, unless `to_the_end`."""
    ending = ""
    try:
        for piece in pieces:
            ending = "\n"
            try:
                _print(piece, end="")
            except BrokenPipeError:
                if not to_the_end:
                    raise typer.Exit from None
            except OSError as error:
                raise GraphfenceError(_cannot_write("standard output", error)) from None
        ending = "\n"
    finally:
        # Also before an error, which would else join the text.
        with suppress(OSError):
            _print(ending, end="")


def write_whole(path: Path, text: str) -> None:
    """A file gets all of `text`, or stays as it was. A pipe or a device gets what it takes."""
    data = text.encode(errors="backslashreplace")
    try:
        if _is_stream(path):
            # A copy of our own descriptor shares its offset with what was printed.
            own = _own_descriptor(path)
            with open(path, "ab") if own is None else open(os.dup(own), "wb") as stream:
                stream.write(data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise GraphfenceError(_cannot_write(path, error)) from None


def _print(text: str, end: str = "\n") -> None:
    if not text or sys.stdout is None:
        return
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), end=end, flush=True)
    except OSError:
        # Or Python would flush the rest at exit, fail again, and change the exit code.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        raise


def _is_stream(path: Path) -> bool:
    """Whether it is a pipe, a device or an open descriptor, which a new file must not replace."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            return True
    except FileNotFoundError:
        return False
    numbered = os.path.realpath(path.parent) == os.path.realpath("/dev/fd")
    return numbered or _own_descriptor(path) is not None


def _own_descriptor(path: Path) -> int | None:
    for descriptor in (1, 2):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _replace(target: Path, data: bytes) -> None:
    draft = target.with_name(f".graphfence-{secrets.token_hex(8)}")
    try:
        with open(draft, "xb") as file:
            with suppress(FileNotFoundError, PermissionError):
                before = target.stat()
                draft.chmod(stat.S_IMODE(before.st_mode))
                os.chown(draft, before.st_uid, before.st_gid)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        try:
            draft.replace(target)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            # A file that is mounted into a container can be written, but not replaced.
            shutil.copyfile(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _cannot_write(what: Path | str, error: OSError) -> str:
    return f"could not write {one_line(what)}: {error.strerror or error}"
