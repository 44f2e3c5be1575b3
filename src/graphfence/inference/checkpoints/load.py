"""Fills a decoder's parameters with its rank's slices, a small block at a time."""

import math
from collections import Counter

from graphfence.inference.checkpoints.layout import pieces
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.models.decoder import Decoder

_BLOCKS_PER_SHARD = 64
_BLOCK_ELEMENTS = (1 << 18, 1 << 23)


def load_shard(decoder: Decoder, weights: Weights) -> None:
    # A block of rows maps those rows whole, also where the rank keeps only some columns.
    budget = weights.spec.weights_held(decoder.shard) // _BLOCKS_PER_SHARD
    budget = min(max(budget, _BLOCK_ELEMENTS[0]), _BLOCK_ELEMENTS[1])
    filled: Counter[str] = Counter()
    for piece in pieces(weights.spec, decoder.shard):
        parameter = decoder.get_parameter(piece.parameter)
        rows, *columns = piece.block
        step = max(1, budget // math.prod(piece.shape[1:]))
        for start in range(0, len(rows), step):
            block = rows[start : start + step]
            out = parameter.narrow(0, filled[piece.parameter], len(block))
            weights.source.read_into(out, piece.name, piece.shape, (block, *columns))
            filled[piece.parameter] += len(block)
