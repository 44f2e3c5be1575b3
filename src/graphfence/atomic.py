"""Replaces a file's contents in one step, so that a failure leaves the old contents."""

import errno
import os
import secrets
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def replace_file(path: Path, chunks: Iterable[bytes]) -> None:
    """Writes through symbolic links, and keeps the file's mode and owner."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".graphfence-{secrets.token_hex(8)}")
    try:
        with open(temporary, "xb") as file:
            with suppress(FileNotFoundError, PermissionError):
                before = target.stat()
                temporary.chmod(stat.S_IMODE(before.st_mode))
                os.chown(temporary, before.st_uid, before.st_gid)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        try:
            temporary.replace(target)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            # A file that is mounted into a container can be written, but not replaced.
            shutil.copyfile(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
