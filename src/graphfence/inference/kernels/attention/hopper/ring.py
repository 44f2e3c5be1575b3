"""A ring of tiles in shared memory, which one warp group fills and others read.

Tiles are numbered from 0 over a program's whole life, and tile `n` lies in buffer `n % 2`.
Each buffer has a barrier that says that it is full, and one that says that it is free. A barrier's
phase flips whenever all its arrivals have come, so a tile's lap tells which phase to wait for.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

# The threads of a warp group, which is what issues a product on SM90.
THREADS = gl.constexpr(128)
_BUFFERS = gl.constexpr(2)
# Waits for all threads of a warp group. Triton 3.6 has it under the second name.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def new_ring(
    dtype: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr, READERS: gl.constexpr
) -> gl.tuple:
    """So many warp groups of `READERS` release each tile."""
    layout: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    buffers = gl.allocate_shared_memory(dtype, [_BUFFERS, ROWS, WIDTH], layout)
    return buffers, _new_barriers(THREADS), _new_barriers(READERS)


@gluon.jit
def _new_barriers(ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [_BUFFERS, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(_BUFFERS):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def _place(ring: gl.tuple, number: gl.tensor) -> gl.tuple:
    """A tile's buffer, its two barriers, and the parity of its lap."""
    buffers, full, free = ring
    number = number.to(gl.uint32)
    index, lap = (number % _BUFFERS).to(gl.int32), number // _BUFFERS
    return buffers.index(index), full.index(index), free.index(index), (lap & 1).to(gl.int32)


@gluon.jit
def copy_tile(ring: gl.tuple, number: gl.tensor, sources: gl.tensor, wanted: gl.tensor) -> None:
    """Starts to copy a tile, once its buffer is free. What is not `wanted` becomes zeros."""
    buffer, full, free, lap = _place(ring, number)
    # A new barrier counts as having ended the phase before its first.
    mbarrier.wait(free, lap ^ 1)
    async_copy.async_copy_global_to_shared(buffer, sources, mask=wanted)
    async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def store_tile(ring: gl.tuple, number: gl.tensor, contents: gl.tensor) -> None:
    """Converts a tile to the ring's dtype and stores it, once its buffer is free."""
    buffer, full, free, lap = _place(ring, number)
    mbarrier.wait(free, lap ^ 1)
    buffer.store(contents.to(buffer.dtype))
    _barrier()
    mbarrier.arrive(full, count=THREADS)


@gluon.jit
def await_tile(ring: gl.tuple, number: gl.tensor) -> None:
    """The tensor cores read by another path than the loader wrote, so a fence has to follow."""
    _, full, _, lap = _place(ring, number)
    mbarrier.wait(full, lap)


@gluon.jit
def tile(ring: gl.tuple, number: gl.tensor) -> gl.shared_memory_descriptor:
    return _place(ring, number)[0]


@gluon.jit
def release(ring: gl.tuple, number: gl.tensor) -> None:
    # One thread arrives for its warp group, so all must have finished reading.
    _barrier()
    mbarrier.arrive(_place(ring, number)[2])
