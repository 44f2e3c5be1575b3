"""Checks a trainer's tensors against a model, and presents them under the layers' names."""

import difflib
import sys
from collections.abc import Iterator
from pathlib import Path
from reprlib import repr as brief
from typing import Any

import torch
from torch import Tensor

from graphfence.errors import InputError, one_line
from graphfence.inference.checkpoints.stored import Entry
from graphfence.inference.checkpoints.views import ExpertEntry, plain_entries
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.kernels.attention.ops import UNSCALED
from graphfence.inference.models.spec import EMBEDDING, HEAD, Spec

# Where an `Entry` says that it comes from, in an error message.
_ORIGIN = Path("the update")
_CHECKSUM_ROWS = 4096


def require_updatable(weights: Weights) -> None:
    """Refuses a model that has values which were calibrated on its old weights."""
    if weights.quantized:
        raise InputError(
            "update_weights cannot make a quantized checkpoint's codes again: load the 16-bit "
            "model, with weights= if it is to be quantized"
        )
    scales = {getattr(each, "fp8_cache", None) for each in weights.spec.sublayers}
    if scales - {None, UNSCALED}:
        raise InputError(
            "this checkpoint's scales for an fp8 cache were calibrated on its own weights, so "
            "update_weights cannot keep them: leave out kv_cache_dtype"
        )


def needed_shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    """The name and shape of every tensor that fills a parameter."""
    parameters = spec.parameters(spec.shards(1)[0]).values()
    return {part.name: part.shape for each in parameters for part in each.slices()}


class Checklist:
    """Keeps track of one update, which must give each of the `shapes` exactly once."""

    def __init__(self, spec: Spec, shapes: dict[str, tuple[int, ...]]) -> None:
        self._spec = spec
        self._shapes = shapes | ({HEAD: shapes[EMBEDDING]} if spec.tied else {})
        self._given: set[str] = set()
        self._tied_checksum: list[int] | None = None

    def accept(self, name: Any, tensor: Any) -> dict[str, Entry]:
        """Checks a tensor without reading it, and returns its parts under the layers' names.

        There are none if the text model has no use for it, and several if it fuses experts.
        """
        if not isinstance(name, str):
            raise InputError(f"a tensor's name is {brief(name)}, but must be text")
        if not isinstance(tensor, Tensor):
            raise InputError(f"{one_line(name)} is a {type(tensor).__name__}, but must be a tensor")
        if name.endswith("rotary_emb.inv_freq"):
            return {}
        entry = Entry(_ORIGIN, name, tuple(tensor.shape), str(tensor.dtype))
        parts = plain_entries({name: entry}, self._spec)
        for ours, part in parts.items():
            self._check_part(ours, part, entry)
        if parts and not tensor.is_floating_point():
            raise InputError(f"{name} is {tensor.dtype}, but must have a float dtype")
        if parts and (tensor.is_meta or tensor.layout != torch.strided):
            raise InputError(f"{name} is a meta or sparse tensor: give one with all its values")
        self._given |= parts.keys()
        return parts

    def is_tied(self, parts: dict[str, Entry]) -> bool:
        """Whether this is the matrix that serves as both the embedding and the head."""
        return self._spec.tied and not parts.keys().isdisjoint((EMBEDDING, HEAD))

    def views(self, parts: dict[str, Entry], whole: Tensor) -> Iterator[tuple[str, Tensor]]:
        """What to write of an accepted tensor. A tied matrix's second copy is only compared."""
        if not self.is_tied(parts):
            for ours, part in parts.items():
                yield ours, part.within(whole) if isinstance(part, ExpertEntry) else whole
        elif self.compare_tied(whole):
            yield EMBEDDING, whole

    def compare_tied(self, whole: Tensor) -> bool:
        """Returns whether this is the tied matrix's first copy. A second must be equal to it."""
        first, self._tied_checksum = self._tied_checksum, _checksum(whole)
        if first not in (None, self._tied_checksum):
            raise InputError(
                f"{HEAD} differs from {EMBEDDING}, but this model ties them: tie them in the "
                "trainer too, or load a checkpoint whose tie_word_embeddings is false"
            )
        return first is None

    def require_complete(self) -> None:
        given, tied = self._given, {EMBEDDING, HEAD}
        if self._spec.tied and given & tied:
            given = given | tied
        if missing := [name for name in self._shapes if name not in given]:
            others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
            raise InputError(
                f"the update lacks {missing[0]}{others}: give all of the model's state_dict()"
            )

    def _check_part(self, ours: str, part: Entry, given: Entry) -> None:
        name = one_line(given.name)
        if ours not in self._shapes:
            close = difflib.get_close_matches(name, self._shapes, n=1)
            raise InputError(
                f"this model has no tensor {name}: use the names of the transformers model, "
                f"such as {close[0] if close else EMBEDDING}, and merge any adapter first"
            )
        if ours in self._given:
            also = "" if ours == given.name else f", as {name}"
            raise InputError(f"the update gives {ours} a second time{also}: give it once")
        if part.shape != (shape := self._shapes[ours]):
            each = f" for each expert's {ours.split('.')[-2]}" if part is not given else ""
            raise InputError(
                f"{name} is {list(given.shape)}, but this model needs {list(shape)}{each}"
            )


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. That module is slow to import, and none exists without it."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def gathered(tensor: Any) -> Tensor:
    """The whole tensor. For a DTensor, all ranks of its mesh must call this together."""
    if not is_sharded(tensor):
        return tensor.detach()
    # FSDP2 may have offloaded the shards to the CPU, where its process group cannot reach them.
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()


def _checksum(matrix: Tensor) -> list[int]:
    """Sums of the values' float32 bits, to compare matrices that are never held together."""
    sums = []
    for block in matrix.split(_CHECKSUM_ROWS):
        bits = block.float().contiguous().view(torch.int32)
        sums += [bits.sum(0), bits.sum(1)]
    return torch.cat(sums).tolist()
