"""Keeps the memory busy while a kernel waits, by bringing its weights into L2. SM90 only."""

import triton
import triton.language as tl
from triton.language.extra.cuda import num_threads

from graphfence.inference.kernels.linear.weights import Operand

# So many programs of any kernel start at once.
_FIRST = tl.constexpr(128)


@triton.jit
def prefetch(
    weight: Operand,
    rows: tl.tensor,
    early: tl.tuple,
    N: tl.constexpr,
    K: tl.constexpr,
    first: int,
    HALVES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`early` has two distances, and no choice of them changes a result.

    The first is in columns of the program's own `rows`, from the column `first`.
    The second is in KiB from the matrix's start, or from the starts of its `HALVES`, and the first
    programs share it. More is soon slower: L2 is smaller than the rows that are being worked on.
    """
    ahead, lead = early
    PLAIN: tl.constexpr = weight.CODE == "plain"
    ROW: tl.constexpr = 2 * K if PLAIN else 4 * weight.STRIDE
    if PDL and ROW % 16 == 0:
        start = weight.data.to(tl.int64)
        PLANES: tl.constexpr = 1 if PLAIN else weight.PLANES
        # The bytes of 8 columns in a plane.
        EIGHT: tl.constexpr = 16 if PLAIN else 32 // weight.EACH
        if ahead > 0:
            starts, size = start + rows.to(tl.int64) * ROW, ahead // 8 * EIGHT
            _along_rows(starts, first // 8 * EIGHT, size, ROW // PLANES, PLANES)
        program = tl.program_id(0) + tl.program_id(1)
        if lead > 0 and program < _FIRST:
            PARTS: tl.constexpr = 2 if HALVES else 1
            share = lead // 16 * (16 * 1024 // PARTS // _FIRST)
            _in_parts(start, (program * share).to(tl.int64), share, N // PARTS * ROW, PARTS)


@triton.jit
def _along_rows(
    starts: tl.tensor, first: int, size: int, PLANE: tl.constexpr, PLANES: tl.constexpr
) -> None:
    if first < PLANE:
        # A piece for each thread: with fewer, threads would repeat one another's requests.
        PIECES: tl.constexpr = max(1, num_threads() // starts.shape[0])
        piece = tl.cdiv(tl.minimum(size, PLANE - first), 16 * PIECES) * 16
        places = first + tl.arange(0, PIECES)[None, :] * piece
        for plane in tl.static_range(PLANES):
            fetch(starts[:, None] + plane * PLANE + places, tl.minimum(piece, PLANE - places))


@triton.jit
def _in_parts(
    start: tl.tensor, first: tl.tensor, size: int, PART: tl.constexpr, PARTS: tl.constexpr
) -> None:
    # A warp sends its threads' requests one by one, so there are few.
    threads = tl.arange(0, num_threads())
    piece = tl.maximum(tl.cdiv(size, 16 * num_threads() // PARTS) * 16, 8192)
    places, left = threads // PARTS * piece, tl.minimum(size, PART - first).to(tl.int32)
    starts = start + first + (threads % PARTS).to(tl.int64) * PART
    fetch(starts + places, tl.minimum(piece, left - places))


@triton.jit
def fetch(addresses: tl.tensor, sizes: tl.tensor) -> None:
    """Both are multiples of 16. A size that is not positive asks for nothing."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0;"
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; } // $0",
        "=r,l,r",
        [addresses, sizes],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
