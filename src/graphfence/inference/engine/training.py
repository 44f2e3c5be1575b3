"""What a trainer does to an engine: it replaces the weights, and borrows the device."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any

import torch
from torch import Tensor

from graphfence.errors import GraphfenceError, InputError, one_line
from graphfence.inference.checkpoints.updates.tensors import (
    Checklist,
    gathered,
    is_sharded,
    needed_shapes,
    require_updatable,
)
from graphfence.inference.engine.agreement import Agreement
from graphfence.inference.engine.engine import Engine
from graphfence.inference.workers.commands import Workers
from graphfence.inference.workers.training import (
    BeginUpdate,
    FinishUpdate,
    Sleep,
    Wake,
    WriteRows,
)

_ASLEEP = "this LLM is asleep: call wake() first"
_HALF_UPDATED = (
    "update_weights has not finished, so this LLM has some old weights and some new ones: "
    "it runs again once an update succeeds"
)
# A tensor is written in blocks of about this many elements, which bounds a spawned rank's copy.
_BLOCK_ELEMENTS = 1 << 24
# The ranks of a job compare about this many values of each tensor.
_SAMPLE_ELEMENTS = 64


class Training:
    """Each method first lets the running requests finish, and holds back new ones until it ends."""

    def __init__(self, engine: Engine) -> None:
        assert engine.weights is not None
        self._engine, self._weights = engine, engine.weights
        self._is_asleep = self._is_half_updated = False

    def update_weights(self, tensors: Any) -> None:
        require_updatable(self._weights)
        with self._engine.paused("update_weights") as (workers, agreement), torch.no_grad():
            if self._is_asleep:
                raise InputError(_ASLEEP)
            with _Lockstep(agreement).guarding() as ranks:
                if isinstance(tensors, Mapping):
                    self._check_whole(tensors, ranks)
                self._write_all(_pairs(tensors), workers, ranks)
            if not self._start_cache(workers.run(FinishUpdate())):
                raise GraphfenceError(
                    "the new weights take more memory, and leave no room for cache_tokens: "
                    "free the device, and update them again"
                )
            self._set(is_half_updated=False)

    def sleep(self) -> None:
        with self._engine.paused("sleep") as (workers, _):
            self._set(is_asleep=True)
            self._engine.forget_cache()
            workers.run(Sleep())

    def wake(self) -> None:
        with self._engine.paused("wake") as (workers, _):
            if not self._is_asleep:
                return
            # A spawned rank cannot use the memory that this process's allocator keeps.
            torch.cuda.empty_cache()
            pages = workers.run(Wake())
            if pages is None or not self._start_cache(pages):
                workers.run(Sleep())
                raise GraphfenceError(
                    "the device has no room for this LLM's weights and cache, so it is still "
                    "asleep: free some of the trainer's memory, and call wake() again"
                )
            self._set(is_asleep=False)

    def _start_cache(self, pages: int) -> bool:
        self._engine.forget_cache(pages)
        return self._engine.restore_cache()

    def _check_whole(self, tensors: Mapping[Any, Any], ranks: "_Lockstep") -> None:
        checklist = Checklist(self._weights.spec, self._shapes)
        for name, tensor in tensors.items():
            if parts := checklist.accept(name, tensor):
                ranks.note(name, tensor)
            if checklist.is_tied(parts):
                checklist.compare_tied(ranks.whole(tensor))
        checklist.require_complete()
        ranks.compare()

    def _write_all(self, pairs: Iterator[Any], workers: Workers, ranks: "_Lockstep") -> None:
        checklist, has_begun = Checklist(self._weights.spec, self._shapes), False

        def write(pair: Any) -> None:
            nonlocal has_begun
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise _not_tensors(f"has a {type(pair).__name__} in it")
            if not (parts := checklist.accept(*pair)):
                return
            ranks.note(*pair)
            if not has_begun:
                # Either every rank refuses to run from here on, or none does.
                ranks.compare()
                has_begun = True
                self._set(is_half_updated=True)
                workers.run(BeginUpdate())
            for name, view in checklist.views(parts, ranks.whole(pair[1])):
                step = max(1, _BLOCK_ELEMENTS // math.prod(view.shape[1:]))
                for first in range(0, len(view), step):
                    workers.run(WriteRows(name, first, view[first : first + step]))

        for pair in pairs:
            write(pair)
            # The iterable may make its next tensor in the memory of this one.
            del pair
        checklist.require_complete()
        ranks.compare()

    def _set(self, *, is_asleep: bool | None = None, is_half_updated: bool | None = None) -> None:
        self._is_asleep = self._is_asleep if is_asleep is None else is_asleep
        if is_half_updated is not None:
            self._is_half_updated = is_half_updated
        half_updated = _HALF_UPDATED if self._is_half_updated else None
        self._engine.refusal = _ASLEEP if self._is_asleep else half_updated

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return needed_shapes(self._weights.spec)


class _Lockstep:
    """Under torchrun, it makes an update fail on every rank or on none. Otherwise it does little.

    A rank that fails says so in place of its next comparison. Ranks compare before each collective,
    so none is left waiting in one.
    """

    def __init__(self, agreement: Agreement | None) -> None:
        self._agreement, self._digest = agreement, blake2b(digest_size=16)
        self._all_know = False

    @contextmanager
    def guarding(self) -> Iterator["_Lockstep"]:
        try:
            yield self
        except BaseException as error:
            if self._agreement is not None and not self._all_know:
                self._agreement.gather(["", one_line(error) or type(error).__name__])
            raise

    def note(self, name: str, tensor: Tensor) -> None:
        """Adds a tensor to the next comparison, with some of its values if each rank has all."""
        if self._agreement is None:
            return
        sample: list[float] = []
        if not is_sharded(tensor):
            side = round(_SAMPLE_ELEMENTS ** (1 / max(tensor.dim(), 1)))
            grid = tuple(slice(None, None, max(1, size // side)) for size in tensor.shape)
            sample = tensor[grid].float().tolist()
        self._digest.update(ascii((name, sample)).encode())

    def whole(self, tensor: Tensor) -> Tensor:
        if is_sharded(tensor):
            self.compare()
        return gathered(tensor)

    def compare(self) -> None:
        if self._agreement is None:
            return
        self._all_know = True
        everyone = self._agreement.gather([self._digest.hexdigest(), None])
        for rank, (_, failure) in enumerate(everyone):
            if failure is not None:
                raise InputError(f"the update failed on rank {rank}: {failure}")
        for rank, each in enumerate(everyone):
            if each != everyone[0]:
                raise InputError(
                    f"ranks 0 and {rank} were given different tensors: give every rank the same "
                    "whole tensors, or the same DTensors, in the same order"
                )
        self._all_know = False


def _pairs(tensors: Any) -> Iterator[Any]:
    if isinstance(tensors, Mapping):
        return iter(tensors.items())
    if isinstance(tensors, str | Tensor) or not isinstance(tensors, Iterable):
        raise _not_tensors(f"is a {type(tensors).__name__}")
    return iter(tensors)


def _not_tensors(fault: str) -> InputError:
    return InputError(
        f"the update {fault}, but must be a mapping of tensors or an iterable of (name, tensor): "
        "give model.state_dict()"
    )
