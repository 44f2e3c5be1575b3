"""The gated delta net on Triton: chooses a step's kernels. It also takes float32."""

import torch
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.batch import SMALL_BATCH, Batch
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.project import product
from graphfence.inference.kernels.recurrent.arguments import (
    DeltaNetHeads,
    DeltaNetState,
    DeltaNetWeights,
)
from graphfence.inference.kernels.recurrent.inputs import Layer
from graphfence.inference.kernels.recurrent.prefill import prefill
from graphfence.inference.kernels.recurrent.scan import scan


def delta_net(
    hidden: Tensor,
    norm_weight: Tensor | None,
    qkvz: Linear,
    gates: Linear,
    eps: float,
    weights: DeltaNetWeights,
    heads: DeltaNetHeads,
    batch: Batch,
    state: DeltaNetState,
) -> Tensor:
    # The small product is first, so that the large one's weights arrive while it runs.
    logits, projected = (product(hidden, norm_weight, matrix, eps) for matrix in (gates, qkvz))
    places = batch.slots, batch.positions, batch.layout
    return delta_rule(
        projected, logits, *state, list(weights), *places, *heads, eps=eps, exact=qkvz.exact
    )


def _output(
    projected: Tensor,
    gates: Tensor,
    memory: Tensor,
    lengths: Tensor,
    inputs: Tensor,
    table: Tensor,
    weights: list[Tensor],
    *_: object,
) -> Tensor:
    width = memory.shape[1] * memory.shape[3]
    return DeltaNetWeights(*weights).head_norm.new_empty((projected.shape[0], width))


@custom_op(_output, mutates=["memory", "lengths", "inputs"])
def delta_rule(
    projected: Tensor,
    gates: Tensor,
    memory: Tensor,
    lengths: Tensor,
    inputs: Tensor,
    table: Tensor,
    weights: list[Tensor],
    slots: Tensor,
    positions: Tensor,
    layout: Tensor,
    group: int,
    skipped: int,
    eps: float,
    exact: bool,
) -> Tensor:
    """As `reference.delta_rule_in_turn`, from float32 projections to the weights' dtype."""
    out = _output(projected, gates, memory, lengths, inputs, table, weights)
    own, (_, heads, key_size, value_size) = DeltaNetWeights(*weights), memory.shape
    layer = Layer(
        projected=projected.contiguous(),
        gates=gates.contiguous(),
        **own._asdict(),
        memory=memory,
        lengths=lengths,
        inputs=inputs,
        table=table,
        slots=slots,
        positions=positions,
        layout=layout,
        out=out,
        eps=eps,
        KEY=tl.constexpr(key_size),
        VALUE=tl.constexpr(value_size),
        TAPS=tl.constexpr(own.convolution.shape[2]),
        GROUP=tl.constexpr(group),
        PAIRS=tl.constexpr(table.shape[1]),
    )
    counts = {
        "tokens": len(projected),
        "heads": heads,
        "key_heads": -(-(skipped + heads) // group),
        "skipped": skipped,
        "ring": inputs.shape[2],
    }
    by_pages = len(projected) > SMALL_BATCH and not exact and out.dtype != torch.float32
    scan(layer, counts, with_chunks=not by_pages)
    if by_pages:
        prefill(layer, counts)
    return out
