"""A LoRA merged into the weights as they are read, so each rank computes only its own slices."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from graphfence.errors import InputError
from graphfence.inference.checkpoints.adapters.adapter import PREFIX, REMEDY, Adapter
from graphfence.inference.checkpoints.files import ADAPTER_CONFIG
from graphfence.inference.checkpoints.stored import FLOATS, Entry, StoredWeights
from graphfence.inference.models.spec import EMBEDDING, HEAD

# A module of one expert. transformers now holds a layer's experts in a parameter, not in modules.
_OF_AN_EXPERT = re.compile(r"\.experts\.\d+\.")


class Update(NamedTuple):
    """A matrix gains `scale * b @ a`. An embedding gains the transpose of that."""

    a: Entry
    b: Entry
    scale: float


@dataclass(frozen=True, slots=True)
class MergedWeights:
    stored: StoredWeights
    updates: Mapping[str, Update]

    def read_into(
        self, out: Tensor, name: str, shape: tuple[int, ...], block: tuple[range, ...]
    ) -> None:
        if (update := self.updates.get(name)) is None:
            self.stored.read_into(out, name, shape, block)
            return
        # The sum is in float64, so that its one rounding does not depend on the sharding.
        merged = torch.empty_like(out, dtype=torch.float64)
        self.stored.read_into(merged, name, shape, block)
        outputs, inputs = reversed(block) if name == EMBEDDING else block
        rank = range(update.a.shape[0])
        a, b = update.a.read((rank, inputs)).to(merged), update.b.read((outputs, rank)).to(merged)
        factors = (a.T, b.T) if name == EMBEDDING else (b, a)
        out.copy_(merged.addmm_(*factors, alpha=update.scale))

    @property
    def tied(self) -> bool:
        """Whether the head still equals the embedding. An update of either one unties them."""
        same = self.stored.entries[HEAD] == self.stored.entries[EMBEDDING]
        return same and not self.updates.keys() & {HEAD, EMBEDDING}


def adapted_vocabulary(adapter: Adapter) -> int | None:
    """The number of rows in the adapter's own embedding, which one with new tokens has."""
    entry = _copy(adapter, EMBEDDING) or _base(adapter, EMBEDDING)
    return entry.shape[0] if entry and len(entry.shape) == 2 else None


def merge(
    adapter: Adapter, base: StoredWeights, shapes: Mapping[str, tuple[int, ...]], tied: bool
) -> MergedWeights:
    """Applies the adapter. `shapes` has every tensor of the model, even a `tied` head."""
    _check_tensors(adapter, shapes)
    entries = dict(base.entries)
    entries |= {name: entry for name in shapes if (entry := _base(adapter, name))}
    # peft loads these into the model's own parameters, which tied modules share.
    if tied:
        entries[HEAD] = entries[EMBEDDING] = _base(adapter, HEAD) or entries[EMBEDDING]
    entries |= {name: entry for name in shapes if (entry := _copy(adapter, name))}
    keeps_tie = tied and adapter.fields["ensure_weight_tying"]
    if keeps_tie and adapter.saves(_module(EMBEDDING)):
        entries[HEAD] = entries[EMBEDDING] = _base(adapter, HEAD) or entries[EMBEDDING]

    if HEAD in entries and adapted_vocabulary(adapter) not in (None, *entries[HEAD].shape[:1]):
        raise InputError(f"the adapter changes the vocabulary, but has no {HEAD} to match")

    updates, idle = {}, []
    trained_by_expert = not adapter.trained_parameters and any(
        map(_OF_AN_EXPERT.search, adapter.tensors)
    )
    for name, shape in shapes.items():
        if adapter.saves(_module(name)) and not _copy(adapter, name):
            raise InputError(f"the adapter lacks {name}, which its modules_to_save calls for")
        if len(shape) == 2:
            targeted = adapter.targets(_module(EMBEDDING if keeps_tie and name == HEAD else name))
            if update := _update(adapter, name, shape, targeted):
                updates[name] = update
            elif targeted and (trained_by_expert or not _OF_AN_EXPERT.search(name)):
                idle.append(_module(name))
    if idle:
        raise InputError(
            f"the adapter has no tensors for {len(idle)} of the modules that it targets, such as "
            f"{idle[0]}: save it again, or correct target_modules in {ADAPTER_CONFIG}"
        )
    return MergedWeights(StoredWeights(entries), updates)


def _check_tensors(adapter: Adapter, shapes: Mapping[str, tuple[int, ...]]) -> None:
    if not adapter.tensors:
        raise InputError(
            f"the adapter {adapter.files.name} has no tensors for a text model: save it again"
        )
    known = {key for name in shapes for key in _whole_keys(name)}
    known |= {key for name in shapes if len(shapes[name]) == 2 for key in _factor_keys(name)}
    for key, entry in adapter.tensors.items():
        # Beside a saved module's plain keys, peft may repeat it and what it replaces.
        wrapped = re.split(r"\.(?:modules_to_save|original_module)\.", key.removeprefix(PREFIX))
        if key not in known and not (len(wrapped) > 1 and adapter.saves(wrapped[0])):
            raise InputError(
                f"the adapter has {key}, which is not merged: check that it was made for this "
                f"model, or {REMEDY}"
            )
        if entry.dtype not in FLOATS:
            raise InputError(f"the adapter's {key} is quantized to {entry.dtype}: {REMEDY}")


def _update(adapter: Adapter, name: str, shape: tuple[int, ...], targeted: bool) -> Update | None:
    module, keys = _module(name), _factor_keys(name)
    if not any(key in adapter.tensors for key in keys):
        return None
    if not targeted:
        raise InputError(
            f"the adapter has tensors for {module}, which {ADAPTER_CONFIG} leaves out: see its "
            "target_modules, target_parameters, exclude_modules and layers_to_transform"
        )
    outputs, inputs = reversed(shape) if name == EMBEDDING else shape
    rank = adapter.rank(module)
    for key, expected in zip(keys, [(rank, inputs), (outputs, rank)], strict=True):
        if key not in adapter.tensors:
            raise InputError(f"the adapter lacks {key}: save it again")
        if (found := adapter.tensors[key].shape) != expected:
            raise InputError(
                f"the adapter's {key} is {list(found)}, but this model and its r or rank_pattern "
                f"call for {list(expected)}: check that it was made for this model"
            )
    return Update(adapter.tensors[keys[0]], adapter.tensors[keys[1]], adapter.scale(module))


def _module(name: str) -> str:
    return name.rpartition(".")[0]


def _factor_keys(name: str) -> list[str]:
    ends = "lora_embedding_{}" if name == EMBEDDING else "lora_{}.weight"
    return [f"{PREFIX}{_module(name)}.{ends.format(factor)}" for factor in "AB"]


def _whole_keys(name: str) -> list[str]:
    """A parameter's possible names: plain, inside a LoRA layer, and beside a saved copy."""
    module, _, kind = name.rpartition(".")
    wrappers = ("", "base_layer.", "original_module.")
    return [f"{PREFIX}{module}.{wrapper}{kind}" for wrapper in wrappers]


def _base(adapter: Adapter, name: str) -> Entry | None:
    """The adapter's tensor that overwrites the model's own parameter, if there is one."""
    plain, under_lora, under_copy = map(adapter.tensors.get, _whole_keys(name))
    return under_copy if adapter.saves(_module(name)) else under_lora or plain


def _copy(adapter: Adapter, name: str) -> Entry | None:
    """The adapter's separate copy of a parameter (`modules_to_save`), if there is one."""
    return adapter.tensors.get(_whole_keys(name)[0]) if adapter.saves(_module(name)) else None
