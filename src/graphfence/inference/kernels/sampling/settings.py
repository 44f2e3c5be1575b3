"""A slot's sampling settings, as a kernel reads them."""

import triton
import triton.language as tl

from graphfence.inference.kernels.sampling import ops

TEMPERATURE = tl.constexpr(ops.TEMPERATURE)
TOP_K = tl.constexpr(ops.TOP_K)
TOP_P = tl.constexpr(ops.TOP_P)
MIN_P = tl.constexpr(ops.MIN_P)
ADJUSTS = tl.constexpr(ops.ADJUSTS)
REPETITION = tl.constexpr(ops.REPETITION)
PRESENCE = tl.constexpr(ops.PRESENCE)
FREQUENCY = tl.constexpr(ops.FREQUENCY)
ENDS_FROM = tl.constexpr(ops.ENDS_FROM)
_COLUMNS = tl.constexpr(ops.SETTINGS)


@triton.jit
def setting(settings: tl.tensor, slot: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    return tl.load(settings + slot * _COLUMNS + COLUMN)
