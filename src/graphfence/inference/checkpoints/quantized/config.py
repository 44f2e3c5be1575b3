"""What `config.json` says of quantized weights, and what `--weights` asks for."""

import logging
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from graphfence.errors import InputError, one_line

log = logging.getLogger(__name__)
ACTIVATIONS = ("auto", "fp8", "full")
REPACKINGS = ("fp8", "int8", "int4", "lossless")
_REMEDY = "use the unquantized checkpoint, with --weights to quantize it"
# The formats in which compressed-tensors stores 8-bit floats and integers.
_COMPRESSED = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")


@dataclass(frozen=True, slots=True)
class Coding:
    """How a module is quantized. One scale covers `rows` by `columns`, where 0 means all."""

    code: str
    rows: int = 1
    columns: int = 0
    zeros: bool = False
    # Whether a group's columns are scattered (act-order), so that a tensor lists their groups.
    ordered: bool = False
    # If its inputs are rounded to fp8: the columns that share a scale, or 0 for a whole token.
    input_group: int | None = None


# A regular expression for the start of a module's name. None leaves the module unquantized.
Rule = tuple[str, Coding | None]


@dataclass(frozen=True, slots=True)
class Quantization:
    """Either a checkpoint's `layout` and `rules`, of which the first match counts, or `repack`."""

    layout: str | None = None
    rules: tuple[Rule, ...] = ()
    repack: str | None = None
    # Whether `repack`ed projections round their inputs to fp8, with a scale for each token.
    fp8_inputs: bool = False
    # What the checkpoint asks of its activations, if `Coding.input_group` cannot express it.
    unsupported_activations: str | None = None

    @property
    def rounds_inputs(self) -> bool:
        codings = (coding for _, coding in self.rules if coding is not None)
        return self.fp8_inputs or any(coding.input_group is not None for coding in codings)

    def coding(self, *names: str) -> Coding | None:
        """The coding of the module that has these names, or None if it is not quantized."""
        for pattern, coding in self.rules:
            if any(re.match(pattern, name) for name in names):
                return coding
        return None


def read_quantization(fields: dict[str, Any], weights: object = None) -> Quantization | None:
    if weights is not None and weights not in REPACKINGS:
        choices = ", ".join(REPACKINGS)
        raise InputError(f"there are no weights {one_line(repr(weights))}: use one of {choices}")
    if fields.get("quantization"):
        raise InputError(f"MLX's format (quantization in config.json) is not supported: {_REMEDY}")
    text = fields.get("text_config")
    stated = (
        fields.get("quantization_config")
        or fields.get("compression_config")
        or (isinstance(text, dict) and text.get("quantization_config"))
    )
    if not stated:
        return None if weights is None else Quantization(repack=str(weights))
    if not isinstance(stated, dict):
        raise InputError("config.json has a quantization_config that is not a JSON object")
    method = _among(stated, "quant_method", _METHODS)
    if weights is not None:
        raise InputError(f"this checkpoint is already quantized ({method}): leave out --weights")
    try:
        found = _METHODS[method](stated)
        for pattern, _ in found.rules:
            re.compile(pattern)
    except (AttributeError, TypeError, OverflowError, RecursionError, re.error) as error:
        raise InputError(f"quantization_config is not valid: {one_line(error)}") from error
    return found


def _among(fields: dict[str, Any], name: str, known: Collection[Any], default: Any = None) -> Any:
    value = default if fields.get(name) is None else fields[name]
    value = value.lower() if isinstance(value, str) else value
    if not any(type(value) is type(each) and value == each for each in known):
        raise InputError(
            f"quantization_config has {name} = {one_line(repr(fields.get(name)))}, which is not "
            f"supported (only {', '.join(map(str, known))}): {_REMEDY}"
        )
    return value


def _refuse(fields: dict[str, Any], *names: str) -> None:
    for name in names:
        if fields.get(name):
            raise InputError(f"quantization_config has {name}, which is not supported: {_REMEDY}")


def _group(fields: dict[str, Any], default: int | None = None) -> int:
    size = fields.get("group_size", default)
    if type(size) is not int or not (0 < size < 1 << 31 or size == -1):
        raise InputError(
            f"quantization_config has group_size = {one_line(repr(size))}: "
            "it must be a whole number of 1 or more, or -1 for a row"
        )
    return max(size, 0)


def _block(fields: dict[str, Any], name: str) -> tuple[int, int]:
    match fields.get(name):
        case [int(rows), int(columns)] if min(rows, columns) > 0 and max(rows, columns) < 1 << 31:
            return rows, columns
    shown = one_line(repr(fields.get(name)))
    raise InputError(f"quantization_config has {name} = {shown}: it must be two sizes")


def with_activations(stated: Quantization | None, activations: object) -> Quantization | None:
    """Applies `--activations`. With `auto`, the rules say what the checkpoint asks for already."""
    if activations not in ACTIVATIONS:
        choices = ", ".join(ACTIVATIONS)
        raise InputError(f"there are no activations {one_line(repr(activations))}: use {choices}")
    found = stated or Quantization()
    if activations == "auto":
        if found.unsupported_activations:
            log.warning(
                "the checkpoint asks for %s: they keep the precision of --dtype instead",
                found.unsupported_activations,
            )
        return stated

    def applied(coding: Coding | None) -> Coding | None:
        if coding is None or coding.code != "fp8":
            return coding
        group = coding.input_group or (128 if coding.columns == 128 else 0)
        return replace(coding, input_group=group if activations == "fp8" else None)

    rules = tuple((pattern, applied(coding)) for pattern, coding in found.rules)
    found = replace(found, rules=rules, fp8_inputs=activations == found.repack)
    if activations == "fp8" and not found.rounds_inputs:
        raise InputError(
            "--activations fp8 needs fp8 weights: use an fp8 checkpoint, or add --weights fp8"
        )
    return stated and found


def _input_group(columns: object) -> int | None:
    """The kernels take a scale for each token, or for a power of two of its columns."""
    fits = type(columns) is int and columns in (0, 16, 32, 64, 128, 256, 512)
    return columns if fits else None  # type: ignore[return-value]


def _compressed_tensors(stated: dict[str, Any]) -> Quantization:
    _refuse(stated, "transform_config", "moe_sparsity_config")
    _among(stated.get("sparsity_config") or {}, "format", ["dense"], "dense")
    _among(stated, "format", (*_COMPRESSED, "mixed-precision"))
    groups = (stated.get("config_groups") or {}).values()
    targets: dict[str, Coding | None] = {}
    unsupported = None
    for group in groups:
        _among(group, "format", (*_COMPRESSED, "dense"), "dense")
        coding = _compressed_coding(group["weights"]) if group.get("weights") else None
        inputs = group.get("input_activations")
        if inputs and coding is not None and coding.code == "fp8":
            coding = replace(coding, input_group=_compressed_inputs(inputs))
        if group.get("output_activations") or (
            inputs and (not coding or coding.input_group is None)
        ):
            unsupported = "activations that are integers, or have fixed scales"
        targets |= dict.fromkeys(group.get("targets"), coding)
    if stated.get("kv_cache_scheme"):
        log.info("the checkpoint has scales for an fp8 cache, which --kv-cache-dtype fp8 uses")
    # A name goes before a pattern, and that before a class.
    ranked = sorted(targets, key=lambda each: (each in _CLASSES, each.startswith("re:"), each))
    rules: list[Rule] = [(_pattern(each), None) for each in stated.get("ignore") or ()]
    rules += ((_pattern(each), targets[each]) for each in ranked)
    return Quantization("compressed-tensors", tuple(rules), unsupported_activations=unsupported)


_EMBEDDING = r".*embed_tokens(_per_layer)?$"
_CLASSES = {"Embedding": _EMBEDDING, "Linear": f"(?!{_EMBEDDING})"}


def _pattern(target: str) -> str:
    return target[3:] if target.startswith("re:") else _CLASSES.get(target, re.escape(target) + "$")


def _compressed_coding(weights: dict[str, Any]) -> Coding:
    _refuse(weights, "dynamic", "sub_block_structure")
    floats = _among(weights, "type", ("int", "float"), "int") == "float"
    bits = _among(weights, "num_bits", (8,) if floats else (4, 8), 8)
    symmetric = _among(weights, "symmetric", (True,) if floats else (True, False), True)
    implied = "tensor" if weights.get("group_size") is None else "group"
    match _among(weights, "strategy", ("tensor", "channel", "group", "block"), implied):
        case "tensor":
            block = 0, 0
        case "channel":
            block = 1, 0
        case "group":
            block = 1, _group(weights)
        case _:
            block = _block(weights, "block_structure")
    ordered = weights.get("actorder") in (True, "group", "dynamic")
    return Coding("fp8" if floats else f"int{bits}", *block, not symmetric, ordered)


def _compressed_inputs(inputs: dict[str, Any]) -> int | None:
    """A scale for the whole batch would tie a request to its neighbours, so each token gets one."""
    if (inputs.get("type"), inputs.get("num_bits"), inputs.get("dynamic")) != ("float", 8, True):
        return None
    by_token = inputs.get("strategy") in ("token", "tensor")
    return _input_group(0 if by_token else inputs.get("group_size"))


def _fp8(stated: dict[str, Any]) -> Quantization:
    _among(stated, "fmt", ["e4m3"], "e4m3")
    block = _block(stated, "weight_block_size") if stated.get("weight_block_size") else (0, 0)
    is_dynamic = stated.get("activation_scheme", "dynamic") == "dynamic"
    coding = Coding("fp8", *block, input_group=_input_group(block[1]) if is_dynamic else None)
    unsupported = "fp8 activations with fixed scales, or in blocks of an unusual width"
    return Quantization(
        "fp8",
        (("", coding),),
        unsupported_activations=unsupported if coding.input_group is None else None,
    )


def _gptq(stated: dict[str, Any]) -> Quantization:
    _refuse(stated, "rotation", "adapter", "is_marlin_format")
    _among(stated, "pack_dtype", ["int32"], "int32")
    versions = "gptq", "gptq_v2"
    version = _among(stated, "checkpoint_format", versions, stated.get("format") or "gptq")
    _among(stated, "format", [version], version)
    return Quantization(version, tuple(_overridden(stated, (4, 8))))


def _awq(stated: dict[str, Any]) -> Quantization:
    _refuse(stated, "rotation", "adapter")
    for name in ("version", "format", "checkpoint_format"):
        _among(stated, name, ["gemm"], "gemm")
    return Quantization("awq", tuple(_overridden({"bits": 4, **stated}, (4,))))


def _overridden(stated: dict[str, Any], widths: tuple[int, ...]) -> Iterator[Rule]:
    """GPTQModel's `dynamic` gives some modules their own settings. "-:" excludes a module."""
    for key, own in (*(stated.get("dynamic") or {}).items(), ("", {})):
        if key.startswith("-:"):
            yield key[2:], None
        else:
            fields = stated | own
            code = f"int{_among(fields, 'bits', widths)}"
            coding = Coding(code, 1, _group(fields, 128), True, bool(fields.get("desc_act")))
            yield key.removeprefix("+:"), coding


def _mxfp4(_: dict[str, Any]) -> Quantization:
    return Quantization("mxfp4", (("", Coding("fp4", 1, 32)),))


_METHODS: dict[str, Callable[[dict[str, Any]], Quantization]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": _mxfp4,
}
