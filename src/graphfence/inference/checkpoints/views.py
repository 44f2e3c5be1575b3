"""Presents a checkpoint's tensors under the names that the layers ask for.

Other spellings are renamed, and a tensor that fuses all experts becomes a view for each of them.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from graphfence.errors import InputError
from graphfence.inference.checkpoints.stored import Entry
from graphfence.inference.checkpoints.unwrap import unwrapped
from graphfence.inference.layers.experts import Experts
from graphfence.inference.models.spec import Spec

# For each ending of a fused tensor's name: the ending for one expert, and the number of dimensions.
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
    """Some `rows` of one `expert` in the fused tensor `name`. Later dimensions are flattened."""

    expert: int
    rows: range
    transposed: bool

    def read(self, block: tuple[range, ...]) -> Tensor:
        return self.within(self.mapped())[tuple(slice(part.start, part.stop) for part in block)]

    def within(self, whole: Tensor) -> Tensor:
        stored = whole[self.expert]
        stored = stored.T if self.transposed else stored.flatten(1) if stored.dim() > 2 else stored
        return stored[self.rows.start : self.rows.stop : self.rows.step]


def plain_name(stored: str, spec: Spec) -> str | None:
    """The layers' name for a tensor, or None if it is no part of the model that we run."""
    if (name := unwrapped(stored)) is None or name.startswith(spec.unused):
        return None
    for alias, ours in spec.aliases:
        name = name.replace(alias, ours)
    return name


def plain_entries(entries: Mapping[str, Entry], spec: Spec) -> dict[str, Entry]:
    experts = spec.experts
    plain: dict[str, Entry] = {}
    for stored, entry in entries.items():
        if (name := plain_name(stored, spec)) is None:
            continue
        if experts is not None and (match := _OF_ALL_EXPERTS.fullmatch(name)):
            prefix, projection, ending = match.groups()
            weight = entries.get(stored.removesuffix(ending))
            by_inputs = weight is not None and _is_transposed(weight, experts, projection)
            plain |= dict(_by_expert(entry, experts, prefix, projection, ending, by_inputs))
        else:
            plain[name] = entry
    return plain


def _is_transposed(weight: Entry, experts: Experts, projection: str) -> bool:
    """Qwen3-VL stores [experts, inputs, outputs]. As in transformers, only the shape shows that."""
    hidden, inner = experts.hidden_size, experts.intermediate_size
    outputs, inputs = (hidden, inner) if projection == "down" else (2 * inner, hidden)
    return outputs != inputs and weight.shape[1:] == (inputs, outputs)


def _by_expert(
    entry: Entry, experts: Experts, prefix: str, projection: str, ending: str, by_inputs: bool
) -> Iterator[tuple[str, Entry]]:
    (kind, dimensions), count = _ENDINGS[ending], experts.count
    if len(entry.shape) != dimensions or entry.shape[0] != count:
        raise InputError(
            f"{entry.name} is {list(entry.shape)} in {entry.file.name}, but config.json calls for "
            f"{dimensions} dimensions and {count} experts: see num_local_experts or num_experts"
        )
    transposed = kind == "weight" if experts.interleaved else by_inputs and dimensions == 3
    outputs, *inputs = reversed(entry.shape[1:]) if transposed else entry.shape[1:]
    inputs = [math.prod(inputs)] if inputs else []
    parts = fused_rows(experts, projection, outputs)
    for expert in range(count):
        for module, part in parts.items():
            shape = (len(part), *inputs)
            view = ExpertEntry(entry.file, entry.name, shape, entry.dtype, expert, part, transposed)
            yield f"{prefix}.{expert}.{module}.{kind}", view


def fused_rows(experts: Experts, projection: str, outputs: int) -> dict[str, range]:
    """The modules of one expert that a fused `gate_up` or `down` holds, each with its outputs."""
    modules = (*experts.gate_up_modules, experts.down_module)
    rows, (gate, up, down) = range(outputs), (name.rpartition(".")[2] for name in modules)
    if projection == "down":
        return {down: rows}
    if experts.interleaved:
        return {gate: rows[::2], up: rows[1::2]}
    return {gate: rows[: outputs // 2], up: rows[outputs // 2 :]}
