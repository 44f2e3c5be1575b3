"""Lines of text through a job's store, for which a rank can wait long and still get signals."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store

# A TCPStore refuses more than 8 MiB at once.
PART_BYTES = 1 << 22
_SLEEP_SECONDS = (2e-5, 0.02)


def post(store: "Store", key: str, line: str) -> None:
    line += "\n"
    for start in range(0, len(line), PART_BYTES):
        store.append(key, line[start : start + PART_BYTES])  # type: ignore[attr-defined]


def wait_for(store: "Store", keys: list[str], give_up: Callable[[float], None]) -> list[bytes]:
    """`give_up` may raise. It is told since when (monotonic) this has waited."""
    since = time.monotonic()
    while True:
        if store.check(keys):
            lines = store.multi_get(keys)
            if all(line.endswith(b"\n") for line in lines):
                return lines
        give_up(since)
        shortest, longest = _SLEEP_SECONDS
        time.sleep(min(max((time.monotonic() - since) / 20, shortest), longest))
