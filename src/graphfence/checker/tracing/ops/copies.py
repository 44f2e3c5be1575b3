"""Remembers which live tensors are copies, in case a collective is given one."""

import sys
import weakref
from collections.abc import Iterable
from dataclasses import replace
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from graphfence.checker.analysis import events as ev
from graphfence.checker.analysis.findings import UNKNOWN, Location
from graphfence.checker.tracing.frames import frame_at, kind_of
from graphfence.checker.tracing.tensors import Storages, has_bytes
from graphfence.compat.dispatch import storage_id

_SWEEP_AT = 512
_INHERITED = 8


class _Copy(NamedTuple):
    storage: weakref.ref[torch.UntypedStorage]
    originals: list[weakref.ref[torch.UntypedStorage]]
    op: str
    code: CodeType | None
    instruction: int


class Copies:
    def __init__(self, storages: Storages) -> None:
        self._storages = storages
        self._copies: dict[int, _Copy] = {}
        self._sweep_at = _SWEEP_AT

    def note(self, op: str, copy: torch.Tensor, originals: list[torch.Tensor]) -> None:
        if not has_bytes(copy):
            return
        storage, sources = copy.untyped_storage(), []
        for original in originals:
            if has_bytes(original) and (source := original.untyped_storage()) is not storage:
                sources.append(weakref.ref(source))
                # A copy of a copy, as in x.cpu().float(), stands for the first original too.
                if earlier := self._find(source):
                    sources += earlier.originals[:_INHERITED]
        if not sources:
            return
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and kind_of(frame.f_code.co_filename) not in ("user", "library"):
            frame = frame.f_back
        if len(self._copies) >= self._sweep_at:
            known = list(self._copies.items())
            self._copies = {key: each for key, each in known if each.storage() is not None}
            self._sweep_at = _SWEEP_AT + 2 * len(self._copies)
        place = (frame.f_code, frame.f_lasti) if frame else (None, 0)
        copied = _Copy(weakref.ref(storage), sources, op, *place)
        self._copies[storage_id(storage)] = copied

    def among(self, buffers: Iterable[torch.Tensor], launch: Location) -> list[ev.Copied]:
        """Returns an event for each buffer that is a copy of a tensor which is still alive."""
        found = []
        for buffer in filter(has_bytes, buffers):
            storage = buffer.untyped_storage()
            if (copy := self._find(storage)) is None or not buffer.numel():
                continue
            alive = (each for ref in copy.originals if (each := ref()) not in (None, storage))
            originals = [self._storages.whole(each, False, UNKNOWN) for each in alive]
            if allocations := tuple(use.allocation for use in originals if use.size):
                use = self._storages.use(buffer, True, _location(copy, launch))
                found.append(ev.Copied(copy.op, use, allocations))
        return found

    def _find(self, storage: torch.UntypedStorage) -> _Copy | None:
        copy = self._copies.get(storage_id(storage))
        return copy if copy is not None and copy.storage() is storage else None


def _location(copy: _Copy, launch: Location) -> Location:
    """Returns where the copy was made. If that is in a library, the user's line is the launch's."""
    if (code := copy.code) is None:
        return launch
    line = next(line for start, end, line in code.co_lines() if start <= copy.instruction < end)
    frame = frame_at(code.co_filename, line or code.co_firstlineno, code.co_name)
    if frame.kind == "user":
        return Location(frame.file, frame.line, frame.source, stack=(frame,))
    return replace(launch, stack=(frame,))
