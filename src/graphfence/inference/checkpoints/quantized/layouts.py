"""The tensors in which each library stores a quantized module. They are checked before loading."""

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial

import torch

from graphfence.errors import InputError
from graphfence.inference.checkpoints.quantized.config import Coding, Quantization
from graphfence.inference.checkpoints.quantized.entry import QuantizedEntry, Scheme, Table
from graphfence.inference.checkpoints.stored import Entry
from graphfence.inference.checkpoints.unwrap import is_wrapped, wrapped_names
from graphfence.inference.kernels.linear.formats import BITS

_SCALES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
# Scales of these dtypes are exponents of 2.
_EXPONENTS = {"F8_E8M0": "uint8", "U8": "uint8"}
# The tensors that a quantized module can have. Any but the first shows that it is quantized.
_PARTS = (
    *("weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point"),
    *("weight_g_idx", "weight_shape", "weight_blocks", "weight_scales"),
    *("qweight", "qzeros", "scales", "g_idx"),
)
_OF_ACTIVATIONS = re.compile(r"[._](input|output|activation|[qkv]|kv)_(scale|zero_point)$")


class _Module:
    """The stored tensors of one matrix."""

    def __init__(self, name: str, parts: dict[str, Entry], shape: tuple[int, ...]) -> None:
        self.name, self.parts, self.shape = name, parts, shape

    def entry(self, part: str, dtypes: Collection[str]) -> Entry:
        if (entry := self.parts.get(part)) is None:
            raise InputError(
                f"the weights lack {self.name}.{part}, which quantization_config calls for"
            )
        if entry.dtype not in dtypes:
            raise InputError(
                f"{entry.name} is {entry.dtype}, but quantization_config calls for "
                + " or ".join(dtypes)
            )
        return entry

    def check(self, entry: Entry, shape: tuple[int, ...]) -> None:
        # The scale of a whole tensor or of each row may be saved with no dimensions of 1.
        squeezed = len(entry.shape) < 2 and shape[1:] == (1,) and math.prod(entry.shape) == shape[0]
        if entry.shape != shape and not squeezed:
            raise InputError(
                f"{entry.name} is {list(entry.shape)} in {entry.file.name}, but config.json calls "
                f"for {list(shape)}: see the model's sizes, and quantization_config's groups"
            )


# The codes, the scales and the zeros.
_Tables = tuple[Table, Table, Table | None]


def _in_order(bits: int, word: int = 32) -> tuple[int, ...]:
    return tuple(range(0, word, bits))


def _compressed_tensors(module: _Module, coding: Coding) -> _Tables:
    scales = Table(module.entry("weight_scale", _SCALES))
    if coding.code == "fp8":
        return Table(module.entry("weight", ["F8_E4M3"])), scales, None
    # Integers are signed unless they are packed.
    if "weight_packed" in module.parts:
        bits = BITS[coding.code]
        codes = Table(module.entry("weight_packed", ["I32"]), shifts=_in_order(bits))
    else:
        bits, codes = 8, Table(module.entry("weight", ["I8"]), added=128)
    if not coding.zeros:
        return codes, scales, None
    zeros = module.entry("weight_zero_point", ["I8"] if codes.added else ["I8", "I32"])
    if zeros.dtype == "I8":
        return codes, scales, Table(zeros, added=1 << bits - 1)
    return codes, scales, Table(zeros, shifts=codes.shifts, axis=0)


def _fp8(module: _Module, coding: Coding) -> _Tables:
    # The codes are multiplied by the scale, even where its name says that it is an inverse.
    part = "weight_scale" if "weight_scale" in module.parts else "weight_scale_inv"
    scales = module.entry(part, _SCALES | _EXPONENTS)
    return Table(module.entry("weight", ["F8_E4M3"])), Table(scales), None


def _gptq(module: _Module, coding: Coding, less_one: bool) -> _Tables:
    shifts = _in_order(BITS[coding.code])
    # Version 1 subtracts 1 from all zero points of a word at once, so a 0 borrows from the next.
    ones = less_one * sum(1 << shift for shift in shifts)
    return (
        Table(module.entry("qweight", ["I32"]), True, shifts=shifts),
        Table(module.entry("scales", _SCALES), True),
        Table(module.entry("qzeros", ["I32"]), True, shifts=shifts, axis=0, added=ones),
    )


def _awq(module: _Module, coding: Coding) -> _Tables:
    table = partial(Table, transposed=True, shifts=(0, 16, 4, 20, 8, 24, 12, 28), axis=0)
    scales = Table(module.entry("scales", _SCALES), True)
    return table(module.entry("qweight", ["I32"])), scales, table(module.entry("qzeros", ["I32"]))


def _mxfp4(module: _Module, coding: Coding) -> _Tables:
    codes = Table(module.entry("weight_blocks", ["U8"]), shifts=_in_order(4, 8))
    return codes, Table(module.entry("weight_scales", _EXPONENTS)), None


_LAYOUTS: dict[str | None, Callable[[_Module, Coding], _Tables]] = {
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "gptq": partial(_gptq, less_one=True),
    "gptq_v2": partial(_gptq, less_one=False),
    "awq": _awq,
    "mxfp4": _mxfp4,
}


def quantized_entries(
    entries: Mapping[str, Entry], shapes: Mapping[str, tuple[int, ...]], stated: Quantization
) -> dict[str, Entry]:
    """Returns `entries` with each quantized module's tensors replaced by one `QuantizedEntry`."""
    found = {name: entry for name, entry in entries.items() if not _OF_ACTIVATIONS.search(name)}
    for name, shape in shapes.items():
        module = name.removesuffix(".weight")
        parts = [part for part in _PARTS if f"{module}.{part}" in found]
        if len(shape) == 2 and parts not in ([], ["weight"]):
            taken = {part: found.pop(f"{module}.{part}") for part in parts}
            found[name] = _matrix(_Module(module, taken, shape), stated)
    return found


def _matrix(module: _Module, stated: Quantization) -> QuantizedEntry:
    last = [*module.parts.values()][-1]
    # A quantizer's rules name modules as they were in memory, which may not be how they are stored.
    in_wrapper = wrapped_names(module.name) if is_wrapped(last.name) else []
    coding = stated.coding(module.name, last.name.rpartition(".")[0], *in_wrapper)
    if coding is None:
        raise InputError(
            f"the weights have {last.name}, but quantization_config leaves that module "
            "unquantized: see its ignore, targets or dynamic"
        )
    (rows, columns), (codes, scales, zeros) = module.shape, _LAYOUTS[stated.layout](module, coding)
    run, group = coding.rows or rows, coding.columns or columns
    if rows % run and codes.entry.name.endswith("experts.gate_up_proj"):
        raise InputError(
            f"{codes.entry.name} has blocks that hold both gate and up rows, which is not "
            "supported: save each expert's projections as tensors of their own"
        )
    scales, zeros = replace(scales, run=run), zeros and replace(zeros, run=run)
    module.check(codes.entry, codes.stored_shape(rows, columns))
    for table in filter(None, (scales, zeros)):
        module.check(table.entry, table.stored_shape(rows, -(-columns // group)))
    scheme = Scheme(
        "int8" if codes.added else coding.code,
        group if group < columns else 0,
        (_SCALES | _EXPONENTS)[scales.entry.dtype],
        zeros is not None,
        # An embedding has no inputs to round.
        None if ".embed_tokens" in module.name else coding.input_group,
    )
    described = codes.entry.file, codes.entry.name, module.shape, "F32"
    part = "weight_g_idx" if stated.layout == "compressed-tensors" else "g_idx"
    has_order = part in module.parts or (coding.ordered and group < columns)
    order = _order(module, part, group) if has_order else None
    return QuantizedEntry(*described, scheme, codes, scales, zeros, order)


def _order(module: _Module, part: str, group: int) -> Entry | None:
    """The tensor with each column's group, or None if every group's columns are consecutive."""
    entry, columns = module.entry(part, ["I32", "I64"]), module.shape[1]
    module.check(entry, (columns,))
    order, usual = entry.read((range(columns),)), torch.arange(columns, device="cpu") // group
    # compressed-tensors fills an order that it never set with -1.
    if (order == usual).all() or (part == "weight_g_idx" and (order == -1).all()):
        return None
    if order.min() < 0 or order.max() > usual[-1]:
        raise InputError(f"{entry.name} names groups that have no scales: see group_size")
    return entry
