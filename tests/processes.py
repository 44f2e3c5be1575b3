"""Finds the ranks that a process has started, and sees them end."""

import time
from contextlib import suppress

import psutil


def children(pid):
    """The rank of each process id."""
    found = {}
    for child in psutil.Process(pid).children():
        with suppress(psutil.Error, KeyError):
            found[child.pid] = int(child.environ()["RANK"])
    return found


def ended(pids):
    deadline = time.monotonic() + 60
    while any(map(_runs, pids)):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return True


def _runs(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
