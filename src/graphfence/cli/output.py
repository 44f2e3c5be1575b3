"""How commands deliver results: they print first, then write each file whole or not at all."""

import json
import os
import stat
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from graphfence.atomic import replace_file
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


def refuse_overwrites(
    outputs: Mapping[str, Path | None], inputs: Mapping[str, Iterable[Path | str | None]]
) -> None:
    """Refuses an output that is also an input of the same run, or another of its outputs.

    The keys name the files for the message, such as "--json" or "the script". Files are compared
    by identity, so symbolic and hard links count. Pipes and devices may be named more than once.
    """
    taken = {_identity(path): name for name, paths in inputs.items() for path in paths if path}
    for name, path in outputs.items():
        if path is None or (identity := _identity(path)) is None:
            continue
        if identity in taken:
            raise InputError(
                f"{name} and {taken[identity]} are the same file, {one_line(path)}, which would "
                f"be overwritten: give another file for {name}"
            )
        # Nobody can tell beforehand which modules a program will import.
        if os.path.realpath(path).endswith(".py") and path.exists():
            raise InputError(
                f"{name} would overwrite the Python file {one_line(path)}: give another file"
            )
        # Standard output is appended to, even where the shell has redirected it to a file.
        if not _is_stream(path):
            taken[identity] = name


def _identity(path: Path | str) -> object:
    """A regular file's inode, or the real path of one that is yet to be made. Otherwise None."""
    path = os.path.expanduser(path)
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return os.path.realpath(path)
    except (OSError, ValueError):
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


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
    """Prints streamed text. A closed pipe ends the command, unless `to_the_end`."""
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
        # The line is ended before an error too, or the message would run on from the text.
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
            replace_file(path, [data])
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


def _cannot_write(what: Path | str, error: OSError) -> str:
    return f"could not write {one_line(what)}: {error.strerror or error}"
