"""Signals: deferring Ctrl-C for a few lines, and ending a process whose main thread is blocked."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# How long a process has to exit by itself after a second signal.
_GRACE_SECONDS = 3.0
_before_forced_exit: list[Callable[[str], None]] = []


@contextmanager
def interrupts_held() -> Iterator[None]:
    """Defers Ctrl-C until the block ends. A second Ctrl-C takes effect at once."""
    on_main = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGINT) if on_main else None
    if not callable(handler):
        yield
        return
    held: list[FrameType | None] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if held:
            held.clear()
            handler(number, frame)
        else:
            held.append(frame)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(signal.SIGINT, held.pop())


@contextmanager
def second_signal_exits(grace: float = _GRACE_SECONDS) -> Iterator[Callable[[], None]]:
    """Ends the process `grace` seconds after a second SIGINT or SIGTERM, if it is still here.

    Python runs signal handlers on the main thread, which may be blocked in a collective. The wakeup
    file descriptor is written to regardless. A program that has dealt with its signals and goes on
    calls the yielded function, which starts the count again.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    handled = threading.Event()

    def count_signals() -> None:
        count = 0
        with open(reader, "rb", buffering=0) as numbers:
            while number := numbers.read(1):
                if number[0] not in STOP_SIGNALS:
                    # `start_again` writes a zero, which thus comes in order with the signals.
                    if number[0] == 0:
                        count = 0
                        handled.clear()
                    continue
                count += 1
                if count > 1 and not handled.wait(grace):
                    force_exit(128 + number[0], "stopped by a second signal")

    def start_again() -> None:
        handled.set()
        os.write(writer, b"\0")

    before = signal.set_wakeup_fd(writer)
    threading.Thread(target=count_signals, name="graphfence-signals", daemon=True).start()
    try:
        yield start_again
    finally:
        signal.set_wakeup_fd(before)
        handled.set()
        os.close(writer)


@contextmanager
def before_forced_exit(callback: Callable[[str], None]) -> Iterator[None]:
    """Within the block, `force_exit` first calls `callback(reason)`, from another thread."""
    _before_forced_exit.append(callback)
    try:
        yield
    finally:
        _before_forced_exit.remove(callback)


def force_exit(code: int, reason: str) -> NoReturn:
    """Ends the process from any thread, without the main thread's help. Spawned ranks follow."""
    try:
        with suppress(OSError):
            # The main thread may hold the lock of `sys.stderr`.
            os.write(2, f"error: {reason}\n".encode())
        for callback in _before_forced_exit:
            callback(reason)
    finally:
        os._exit(code)
