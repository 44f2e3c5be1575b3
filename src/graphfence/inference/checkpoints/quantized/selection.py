"""Which of a rank's matrices are narrow, and in what format."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch

from graphfence.distributed.plan import Shard
from graphfence.inference.checkpoints.layout import Piece, pieces
from graphfence.inference.checkpoints.quantized.entry import QuantizedEntry
from graphfence.inference.checkpoints.quantized.repack import repack_scheme
from graphfence.inference.kernels.linear.formats import Format
from graphfence.inference.kernels.linear.lossless import room_for
from graphfence.inference.models.spec import Spec


def parameters(spec: Spec, shard: Shard) -> dict[str, list[Piece]]:
    found = defaultdict(list)
    for piece in pieces(spec, shard):
        found[piece.parameter].append(piece)
    return found


def can_be_narrow(parts: Sequence[Piece]) -> bool:
    """A router is small, and its rounding would change which experts run."""
    return len(parts[0].shape) == 2 and not parts[0].parameter.endswith(".router.weight")


def format_of(
    parts: Sequence[Piece],
    quantized: Mapping[str, QuantizedEntry],
    repack: str | None,
    dtype: torch.dtype,
) -> Format | None:
    """A lossless matrix may turn out to need more room for outliers, or to stay plain."""
    if not can_be_narrow(parts):
        return None
    columns, width = parts[0].block[1], parts[0].shape[1]
    if repack is not None:
        if (scheme := repack_scheme(repack, parts[0].parameter)) is None:
            return None
        format = scheme.format(columns, width, dtype)
        return replace(format, outliers=room_for(len(columns))) if repack == "lossless" else format
    entries = [quantized[part.name] for part in parts if part.name in quantized]
    if len(entries) < len(parts) or len({entry.scheme for entry in entries}) > 1:
        return None
    orders = 0
    if any(entry.order for entry in entries):
        sizes = [rows_of(list(same)) for _, same in groupby(parts, lambda part: part.name)]
        orders = sum(sizes) // math.gcd(*sizes)
    return entries[0].scheme.format(columns, width, dtype, orders)


def rows_of(parts: Sequence[Piece]) -> int:
    return sum(len(part.block[0]) for part in parts)


def share_read(spec: Spec, parameter: str, batch: int) -> float:
    """How much of a matrix a decode step reads."""
    experts = spec.experts
    if experts is not None and ".experts_" in parameter:
        return experts.used_by(batch) / experts.count
    return spec.tied or parameter != "embedding.weight"
