"""Names CUDA's streams in the order that they are met."""

from collections.abc import Callable
from functools import cached_property

import torch

from graphfence.compat.cuda_trace import raw_queries


class StreamNames:
    def __init__(self) -> None:
        self._names: dict[tuple[int, int], str] = {}

    @cached_property
    def _queries(self) -> tuple[Callable[[], int], Callable[[int], int]]:
        return raw_queries()

    def device(self) -> int:
        return self._queries[0]()

    def current(self, device: int) -> str:
        return self.name(device, self._queries[1](device))

    def of(self, stream: torch.Stream) -> str:
        index = stream.device_index
        cuda = torch.cuda.Stream(
            stream_id=stream.stream_id, device_index=index, device_type=stream.device_type
        )
        return self.name(index, cuda.cuda_stream)

    def name(self, device: int, handle: int, kind: str = "stream") -> str:
        # The default stream has the same handle on every device; any other has one of its own.
        key = (device, 0) if handle == 0 else (-1, handle)
        if key not in self._names:
            label = f"{kind} {len(self._names)}" if handle else "default stream"
            self._names[key] = f"cuda:{device} {label}"
        return self._names[key]

    def on_device(self, device: int) -> tuple[str, ...]:
        names = list(self._names.values())
        return tuple(name for name in names if name.startswith(f"cuda:{device} "))
