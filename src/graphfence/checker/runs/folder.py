"""A folder as a store, for the processes that a command starts.

Unlike a socket it needs no server, and survives a fork and the closing of all descriptors.
"""

import os
from contextlib import suppress
from typing import Protocol

# A program under test may have mocked these by the time that we need them.
_open, _replace = open, os.replace


class Store(Protocol):
    """What the checker uses of a c10d store."""

    def set(self, key: str, value: str, /) -> None: ...

    def get(self, key: str, /) -> bytes: ...

    def check(self, keys: list[str], /) -> bool: ...

    def delete_key(self, key: str, /) -> object: ...


class Folder:
    """Once the check is over the folder is gone, and what a process still writes is dropped."""

    def __init__(self, path: str) -> None:
        self.path = path

    def append(self, key: str, value: str) -> None:
        with suppress(FileNotFoundError), _open(self._file(key), "ab") as file:
            file.write(value.encode())

    def set(self, key: str, value: str) -> None:
        draft = self._file(f"{key}.draft")
        with suppress(FileNotFoundError):
            with _open(draft, "wb") as file:
                file.write(value.encode())
            _replace(draft, self._file(key))

    def get(self, key: str) -> bytes:
        with _open(self._file(key), "rb") as file:
            return file.read()

    def check(self, keys: list[str]) -> bool:
        return all(os.access(self._file(key), os.F_OK) for key in keys)

    def delete_key(self, key: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._file(key))

    def _file(self, key: str) -> str:
        return f"{self.path}/{key.replace('/', '.')}"
