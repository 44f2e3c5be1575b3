"""A last word before the process ends."""

import atexit
import os
from collections.abc import Callable
from typing import NoReturn


def before_exit(end: Callable[[str], None]) -> None:
    """Calls `end(error)` however Python is left. Exit handlers that come later run first."""
    leave = os._exit

    def exit_at_once(code: int) -> NoReturn:
        try:
            end(f"exit code {code}" if code else "")
        finally:
            leave(code)

    os._exit = exit_at_once  # type: ignore[assignment]
    atexit.register(end, "")
