"""Attention of the chunks of prompts, with a warp group for each part of the work.

One loads (`loader.py`), and two compute (`softmax.py`). They meet only in rings of tiles in shared
memory (`ring.py`), so that loads, products and exponentials all overlap.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from graphfence.inference.kernels.attention.arguments import AttentionArguments
from graphfence.inference.kernels.attention.hopper.loader import load_tiles
from graphfence.inference.kernels.attention.hopper.ring import new_ring
from graphfence.inference.kernels.attention.hopper.softmax import attend_half
from graphfence.inference.kernels.attention.hopper.work import QUERIES, Step
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next

# Each thread of the three warp groups starts with so many registers. The loader gives some away.
_REGISTERS = gl.constexpr(168)


def attend_prefill_on_hopper(common: AttentionArguments, layout: Tensor, blocks: int) -> None:
    """There is a program for each head of so many `blocks`. It takes more if there are more."""
    out, value_scale = common.result
    step = Step(
        queries=common.queries,
        cache=(common.keys, common.values),
        sinks=common.sinks,
        slots=common.slots,
        positions=common.positions,
        layout=layout,
        page_table=common.page_table,
        out=out,
        scale=common.scale,
        value_scale=1.0 if value_scale is None else value_scale,
        WINDOW=gl.constexpr(common.WINDOW),
        HEADS=gl.constexpr(common.HEADS),
        KV_HEADS=gl.constexpr(common.KV_HEADS),
        GROUP=gl.constexpr(common.GROUP),
        WIDTH=gl.constexpr(common.WIDTH),
    )
    _attend_prefill_on_hopper[(common.HEADS * blocks,)](
        step,
        stride=common.stride,
        skipped=common.skipped,
        TOKENS=128 if common.WIDTH <= 128 else 64,
        # An fp8 cache passes through the loader's registers.
        LOADER_REGISTERS=88 if common.keys.itemsize == 1 else 56,
        num_warps=4,
        maxnreg=_REGISTERS.value,
        **launch_options(common.keys.device),
    )


@gluon.jit(do_not_specialize=["stride", "skipped"])
def _attend_prefill_on_hopper(
    step: Step,
    stride: int,
    skipped: int,
    TOKENS: gl.constexpr,
    LOADER_REGISTERS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    release_next(PDL)
    # See `pages.for_product`.
    cached: gl.constexpr = step.cache[0].dtype.element_ty
    dtype: gl.constexpr = gl.float16 if cached.is_fp8() else cached
    rings = (
        new_ring(dtype, ROWS=QUERIES, WIDTH=step.WIDTH, READERS=1),
        new_ring(dtype, ROWS=TOKENS, WIDTH=step.WIDTH, READERS=2),
        new_ring(dtype, ROWS=TOKENS, WIDTH=step.WIDTH, READERS=2),
    )
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (attend_half, (step, rings, gl.constexpr(0))),
            (attend_half, (step, rings, gl.constexpr(1))),
            (load_tiles, (step, rings, stride, skipped)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[(3 * _REGISTERS - LOADER_REGISTERS) // 2, LOADER_REGISTERS],
    )
