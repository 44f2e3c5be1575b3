"""A LoRA as peft saves it: which modules it adapts, and how strongly."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from graphfence.errors import InputError, one_line
from graphfence.inference.checkpoints.files import ADAPTER_CONFIG, ModelFiles
from graphfence.inference.checkpoints.stored import Entry, read_header

ADAPTER_WEIGHTS = "adapter_model.safetensors"
# The start of every tensor's name in that file.
PREFIX = "base_model.model."
REMEDY = "merge it with peft's merge_and_unload, and give the folder that you save"
_NAMES = (str, list, type(None))
_PATTERN = (dict, type(None))
# The fields that are applied, with their types and peft's defaults.
_APPLIED: dict[str, tuple[tuple[type, ...], object]] = {
    "base_model_name_or_path": ((str, type(None)), None),
    "revision": ((str, type(None)), None),
    "r": ((int,), 8),
    "lora_alpha": ((int, float), 8),
    "use_rslora": ((bool, type(None)), False),
    "rank_pattern": (_PATTERN, None),
    "alpha_pattern": (_PATTERN, None),
    "target_modules": (_NAMES, None),
    "target_parameters": ((list, type(None)), None),
    "exclude_modules": (_NAMES, None),
    "layers_to_transform": ((int, list, type(None)), None),
    "modules_to_save": ((list, type(None)), None),
    "ensure_weight_tying": ((bool, type(None)), False),
}
_WANTED = {
    "r": "a whole number of 1 or more, with no point and no quotes",
    "lora_alpha": "a number, with no quotes",
    "rank_pattern": "regular expressions, each with a whole number",
    "alpha_pattern": "regular expressions, each with a number",
}
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    # The others, such as PiSSA's, also change the base weights.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}
# These fields change no output, or only through the tensors. Any other field must be unset.
_HARMLESS = {
    "auto_mapping",
    "bias",
    "corda_config",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "loftq_config",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
}


@dataclass(frozen=True, slots=True)
class Adapter:
    """A `module` is named as in the layers: `model.layers.0.mlp.up_proj`.

    The `fields` name modules as the model did in training, and `renamed.for_model` finds out how.
    """

    files: ModelFiles
    fields: Mapping[str, Any]
    tensors: Mapping[str, Entry]
    # The name that a module had in training, where it may have been another.
    trained_modules: Mapping[str, str] = field(default_factory=dict)
    # For a module of one expert: the name of the parameter that held all experts in training.
    trained_parameters: Mapping[str, str] = field(default_factory=dict)

    def rank(self, module: str) -> int:
        return _by_pattern(self.fields["rank_pattern"], self._target(module), self.fields["r"])

    def scale(self, module: str) -> float:
        patterns, rank = self.fields["alpha_pattern"], self.rank(module)
        alpha = _by_pattern(patterns, self._target(module), self.fields["lora_alpha"])
        return alpha / (math.sqrt(rank) if self.fields["use_rslora"] else rank)

    def saves(self, module: str) -> bool:
        """Whether it has a whole copy of `module`, or of a module around it."""
        trained = self.trained_modules.get(module, module)
        return any(f".{name}." in f".{trained}." for name in self.fields["modules_to_save"] or ())

    def targets(self, module: str) -> bool:
        if module in self.trained_parameters:
            return True
        as_module, as_parameter = self._targets_module(module), self._parameter(module) is not None
        if as_module and as_parameter:
            raise InputError(
                f"the adapter has {module} in both target_modules and target_parameters: "
                f"take it out of one of them in {ADAPTER_CONFIG}"
            )
        return as_module or as_parameter

    def targets_parameter(self, trained: str) -> bool:
        return _among(self.fields["target_parameters"], trained)

    def _parameter(self, module: str) -> str | None:
        """The name of the module's weight, if it is among the `target_parameters`."""
        weight = f"{self.trained_modules.get(module, module)}.weight"
        name = self.trained_parameters.get(module, weight)
        return name if self.targets_parameter(name) else None

    def _target(self, module: str) -> str:
        """The name that peft looks up in `rank_pattern` and `alpha_pattern`."""
        return self._parameter(module) or self.trained_modules.get(module, module)

    def _targets_module(self, module: str) -> bool:
        names, layers = self.fields["target_modules"], self.fields["layers_to_transform"]
        trained = self.trained_modules.get(module, module)
        if self.saves(module) or _among(self.fields["exclude_modules"], trained):
            return False
        if names == "all-linear":
            return trained.endswith("_proj")
        if isinstance(names, list) and trained not in names and layers not in (None, []):
            indices = layers if isinstance(layers, list) else [layers]
            if not any(f".layers.{index}." in trained for index in indices):
                return False
        if names is None and not self.fields["target_parameters"]:
            names = ["q_proj", "v_proj"]
        return _among(names, trained)


def open_adapter(files: ModelFiles) -> Adapter:
    stated = files.read_json(ADAPTER_CONFIG)
    if stated is None:
        raise InputError(f"{files.name} has no {ADAPTER_CONFIG}: give a LoRA as peft saves it")
    _refuse_unsupported(stated, files)
    fields = {name: stated.get(name, default) for name, (_, default) in _APPLIED.items()}
    for name, value in fields.items():
        if not _is_valid(name, value):
            raise InputError(
                f"{files.folder / ADAPTER_CONFIG} has {name} = {one_line(repr(value))}, "
                f"but it must be {_WANTED.get(name, 'as peft writes it')}"
            )
    files.fetch([ADAPTER_WEIGHTS])
    if not os.path.isfile(files.folder / ADAPTER_WEIGHTS):
        raise InputError(
            f"{files.name} has {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS}. "
            "A pickled adapter (.bin) is never loaded: convert it to safetensors"
        )
    return Adapter(files, fields, read_header(files.folder / ADAPTER_WEIGHTS))


def _refuse_unsupported(stated: Mapping[str, Any], files: ModelFiles) -> None:
    for name, value in {"peft_type": None, **stated}.items():
        known = name in _APPLIED or name in _HARMLESS
        if value not in _CHOICES[name] if name in _CHOICES else value and not known:
            setting = one_line(f"{name} = {value!r}")
            raise InputError(
                f"the adapter {files.name} has {setting}, which is not merged: {REMEDY}"
            )


def _is_valid(name: str, value: Any) -> bool:
    if type(value) not in _APPLIED[name][0]:
        return False
    if isinstance(value, dict):
        each = "r" if name == "rank_pattern" else "lora_alpha"
        return all(_compiles(_ending(key)) and _is_valid(each, value[key]) for key in value)
    if isinstance(value, str) and name.endswith("_modules"):
        return _compiles(value)
    if name == "r":
        return 1 <= value < 1 << 32
    return name != "lora_alpha" or abs(value) < 1e30


def _compiles(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        return False
    return True


def _ending(pattern: str) -> str:
    return rf"(.*\.)?({pattern})"


def _by_pattern(patterns: Mapping[str, Any] | None, module: str, default: Any) -> Any:
    """The value of the first pattern that matches the module's name."""
    found = (value for key, value in (patterns or {}).items() if re.fullmatch(_ending(key), module))
    return next(found, default)


def _among(names: str | list[str] | None, module: str) -> bool:
    """As in peft, a string is a regular expression, and a list holds the endings of names."""
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in names or ())
