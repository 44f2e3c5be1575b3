"""Presents an adapter's tensors under the names that the layers use, as `views` does for weights.

peft names them after the model in memory, which may be a multimodal wrapper, and which holds all
experts of a layer in two parameters. The factors of such a parameter become a pair for each expert.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from graphfence.errors import InputError
from graphfence.inference.checkpoints.adapters.adapter import PREFIX, REMEDY, Adapter
from graphfence.inference.checkpoints.files import ADAPTER_CONFIG
from graphfence.inference.checkpoints.stored import Entry
from graphfence.inference.checkpoints.unwrap import wrapped_like
from graphfence.inference.checkpoints.views import fused_rows, plain_name
from graphfence.inference.layers.experts import Experts
from graphfence.inference.models.spec import Spec

# Splits a tensor's name into the module, and what peft or the module itself has added to that.
_KEY = re.compile(r"(.*?)(\.(?:base_layer|lora_\w+|modules_to_save|original_module)\b.*|\.\w+)")


@dataclass(frozen=True, slots=True)
class ExpertFactor(Entry):
    """One expert's `rows` and `columns` of a factor that all experts share."""

    rows: range
    columns: range

    def read(self, block: tuple[range, ...]) -> Tensor:
        rows, columns = block
        parts = self.rows[rows.start : rows.stop], self.columns[columns.start : columns.stop]
        return self.mapped()[tuple(slice(part.start, part.stop, part.step) for part in parts)]


def for_model(adapter: Adapter, spec: Spec) -> Adapter:
    """The adapter with the names of this model. Tensors outside its text model are dropped."""
    tensors, trained = {}, {}
    for key, entry in adapter.tensors.items():
        if not key.startswith(PREFIX) or not (match := _KEY.fullmatch(key.removeprefix(PREFIX))):
            tensors[key] = entry
        elif (weight := plain_name(f"{match[1]}.weight", spec)) is not None:
            module = weight.removesuffix(".weight")
            tensors[PREFIX + module + match[2]], trained[module] = entry, match[1]
    # A module that has no tensors was inside the same wrapper as those that have some.
    parameters = replace(spec, tied=False).parameters(spec.shards(1)[0]).values()
    modules = {part.name.rpartition(".")[0] for each in parameters for part in each.slices()}
    mixtures = dict(_mixtures(spec))
    trained = wrapped_like(modules | mixtures.keys(), examples=trained.values()) | trained
    adapter = replace(adapter, tensors=tensors, trained_modules=trained)
    for module, experts in mixtures.items():
        adapter = _split_by_expert(adapter, module, experts)
    return adapter


def _mixtures(spec: Spec) -> Iterator[tuple[str, Experts]]:
    """Each layer's experts, with the name of the module that holds them all."""
    for index, layer in enumerate(spec.layers):
        for each in layer.feed_forwards:
            if isinstance(each, Experts):
                yield f"model.layers.{index}.{each.down_module.partition('.{expert}')[0]}", each


def _split_by_expert(adapter: Adapter, module: str, experts: Experts) -> Adapter:
    names = {each: f"{adapter.trained_modules[module]}.{each}_proj" for each in ("down", "gate_up")}
    if any(adapter.targets_parameter(f"{name}_bias") for name in names.values()):
        raise InputError(f"the adapter's target_parameters have the experts' biases: {REMEDY}")
    targeted = [each for each, name in names.items() if adapter.targets_parameter(name)]
    if not targeted:
        return adapter
    tensors, parameters = dict(adapter.tensors), dict(adapter.trained_parameters)
    adapter = replace(adapter, tensors=tensors, trained_parameters=parameters)
    hidden, inner, count = experts.hidden_size, experts.intermediate_size, experts.count
    # peft wraps the module once for each parameter, and the wrapper of `down_proj` is outermost.
    for depth, projection in enumerate(targeted):
        outputs, inputs = (hidden, inner) if projection == "down" else (2 * inner, hidden)
        parts = {
            (expert, f"{module}.{expert}.{name}"): rows
            for name, rows in fused_rows(experts, projection, outputs).items()
            for expert in range(count)
        }
        parameters |= {own: names[projection] for _, own in parts}
        rank = adapter.rank(next(iter(parts))[1])
        key = f"{PREFIX}{module}.{'base_layer.' * depth}lora_{{}}.weight"
        a = _take(tensors, key.format("A"), (count * rank, inputs))
        b = _take(tensors, key.format("B"), (outputs, count * rank))
        for (expert, own), rows in parts.items():
            # An expert's rows of A are adjacent, but its columns of B alternate with the others'.
            adjacent = range(expert * rank, (expert + 1) * rank)
            alternating = range(expert, count * rank, count)
            tensors[f"{PREFIX}{own}.lora_A.weight"] = _part(a, adjacent, range(inputs))
            tensors[f"{PREFIX}{own}.lora_B.weight"] = _part(b, rows, alternating)
    return adapter


def _take(tensors: dict[str, Entry], key: str, shape: tuple[int, int]) -> Entry:
    if (entry := tensors.pop(key, None)) is None:
        raise InputError(
            f"the adapter lacks {key}: save it again, "
            f"or correct target_parameters in {ADAPTER_CONFIG}"
        )
    if entry.shape != shape:
        raise InputError(
            f"the adapter's {entry.name} is {list(entry.shape)}, but this model and its r, "
            f"rank_pattern and target_parameters call for {list(shape)}: check that it was made "
            f"for this model, or {REMEDY}"
        )
    return entry


def _part(factor: Entry, rows: range, columns: range) -> ExpertFactor:
    shape = len(rows), len(columns)
    return ExpertFactor(factor.file, factor.name, shape, factor.dtype, rows, columns)
