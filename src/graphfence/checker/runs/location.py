"""Where a process stands, for the report of a run that was cut short."""

import threading

from graphfence.checker.analysis.findings import UNKNOWN
from graphfence.checker.analysis.phrases import place
from graphfence.checker.tracing import places

_THREADS = 4


def location() -> str:
    """The line of the main thread, and of the others that the process would wait for."""
    clauses = []
    for thread in [thread for thread in threading.enumerate() if not thread.daemon]:
        location = places.locate(places.frame_of(thread.ident or 0))
        if location is not UNKNOWN:
            who = f"with thread {thread.name} " * (thread is not threading.main_thread())
            inside = f" (in {place(location.origin)})" * bool(location.within)
            clauses.append(f"{who}at {place(location)}  {location.source}{inside}")
    return "; ".join(clauses[:_THREADS]) or "inside Python or PyTorch"
