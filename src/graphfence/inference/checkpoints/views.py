"""Stored tensors under the names of `names`, with a plain matrix for each expert's projection."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from graphfence.errors import InputError
from graphfence.inference.checkpoints.names import Names, names_of
from graphfence.inference.checkpoints.stored import Entry
from graphfence.inference.models.spec import Spec

# What Gemma 3 has beside its text model.
_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
# By the ending of a tensor of all experts: that of one expert's, and the tensor's dimensions.
_ENDINGS = {
    "": ("weight", 3),
    "_bias": ("bias", 2),
    "_blocks": ("weight_blocks", 4),
    "_scales": ("weight_scales", 3),
    "_scale_inv": ("weight_scale_inv", 3),
}
_OF_ALL_EXPERTS = re.compile(rf"(.*\.experts)\.(gate_up|down)_proj({'|'.join(_ENDINGS)})")


@dataclass(frozen=True, slots=True)
class ExpertEntry(Entry):
    """One `expert`'s `rows` in the tensor `name`. Dimensions after the rows count as one."""

    expert: int
    rows: range
    transposed: bool

    def read(self, block: tuple[range, ...]) -> Tensor:
        return self.within(self.mapped())[tuple(slice(part.start, part.stop) for part in block)]

    def within(self, whole: Tensor) -> Tensor:
        stored = whole[self.expert]
        stored = stored.T if self.transposed else stored.flatten(1) if stored.dim() > 2 else stored
        return stored[self.rows.start : self.rows.stop : self.rows.step]


def plain_entries(entries: Mapping[str, Entry], spec: Spec) -> dict[str, Entry]:
    names = names_of(spec.family)
    plain: dict[str, Entry] = {}
    for name, entry in entries.items():
        if _VISION.match(name):
            continue
        for alias, ours in names.aliases:
            name = name.replace(alias, ours)
        if spec.experts is not None and (match := _OF_ALL_EXPERTS.fullmatch(name)):
            plain |= dict(_by_expert(entry, spec.experts.count, names, *match.groups()))
        else:
            plain[name] = entry
    return plain


def _by_expert(
    entry: Entry, count: int, names: Names, experts: str, projection: str, ending: str
) -> Iterator[tuple[str, Entry]]:
    kind, dimensions = _ENDINGS[ending]
    if len(entry.shape) != dimensions or entry.shape[0] != count:
        raise InputError(
            f"{entry.name} is {list(entry.shape)} in {entry.file.name}, but config.json calls for "
            f"{dimensions} dimensions and {count} experts: see num_local_experts or num_experts"
        )
    transposed = names.interleaved and kind == "weight"
    outputs, *inputs = reversed(entry.shape[1:]) if transposed else entry.shape[1:]
    inputs = [math.prod(inputs)] if inputs else []
    rows, (gate, up, down) = range(outputs), names.expert
    if projection == "down":
        parts = {down: rows}
    elif names.interleaved:
        parts = {gate: rows[::2], up: rows[1::2]}
    else:
        parts = {gate: rows[: outputs // 2], up: rows[outputs // 2 :]}
    for expert in range(count):
        for module, part in parts.items():
            stored = entry.file, entry.name, (len(part), *inputs), entry.dtype
            view = ExpertEntry(*stored, expert, part, transposed)
            yield f"{experts}.{expert}.{module}.{kind}", view
