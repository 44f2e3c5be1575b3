"""Each token's experts, and each expert's tokens. Neither needs an atomic or the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.experts.routing import Routing, SigmoidRouting
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.project import product

_SCANNED_AT_ONCE = 4096
_TAKEN = tl.constexpr(-(2**31))


def route(
    hidden: Tensor,
    norm_weight: Tensor,
    router: Linear,
    eps: float,
    chosen: int,
    renormalizes: bool,
    *,
    sigmoid: SigmoidRouting | None = None,
    correction_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    expert_scales: Tensor | None = None,
) -> Routing:
    logits = product(hidden, norm_weight, router, eps, logit_scale)
    if sigmoid is None:
        found = best_experts(logits, chosen, renormalizes, router.exact, expert_scales)
    else:
        found = best_experts_by_sigmoid(
            logits, chosen, renormalizes, router.exact, correction_bias, *sigmoid
        )
    return Routing(router.shape[0], *found)


def _outputs(logits: Tensor, chosen: int, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    tokens, count = logits.shape
    experts = logits.new_empty((tokens, chosen), dtype=torch.int32)
    return experts, logits.new_empty((tokens, chosen)), experts.new_empty((count, 1 + tokens))


@custom_op(_outputs)
def best_experts(
    logits: Tensor,
    chosen: int,
    renormalizes: bool,
    always_groups: bool,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of a `Routing`. A single token's groups are filled only on request."""
    (experts, weights, groups), (tokens, count) = _outputs(logits, chosen), logits.shape
    # One warp, so that a maximum is one instruction and needs no barrier.
    _best_experts[(tokens,)](
        logits.contiguous(),
        expert_scales,
        experts,
        weights,
        COUNT=count,
        CHOSEN=chosen,
        RENORMALIZES=renormalizes,
        num_warps=1,
        **launch_options(logits.device),
    )
    if tokens > 1 or always_groups:
        group(experts, groups)
    return experts, weights, groups


@custom_op(_outputs)
def best_experts_by_sigmoid(
    logits: Tensor,
    chosen: int,
    renormalizes: bool,
    always_groups: bool,
    correction_bias: Tensor | None,
    groups: int,
    chosen_groups: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`best_experts` for a `SigmoidRouting`, whose fields are the last three arguments."""
    (experts, weights, by_expert), (tokens, count) = _outputs(logits, chosen), logits.shape
    _best_experts_by_sigmoid[(tokens,)](
        logits.contiguous(),
        correction_bias,
        experts,
        weights,
        scale,
        COUNT=count,
        CHOSEN=chosen,
        RENORMALIZES=renormalizes,
        GROUPS=groups,
        CHOSEN_GROUPS=chosen_groups,
        num_warps=1,
        **launch_options(logits.device, fused=False),
    )
    if tokens > 1 or always_groups:
        group(experts, by_expert)
    return experts, weights, by_expert


def group(experts: Tensor, groups: Tensor) -> None:
    """Fills int32 [count, 1 + tokens]: how many pairs an expert has, then those pairs in order.

    A pair is a token with one of its experts, and its number is its place in the flat `experts`.
    """
    block = min(_SCANNED_AT_ONCE, max(32, triton.next_power_of_2(experts.numel())))
    _group[(len(groups),)](
        *(experts.contiguous(), groups, experts.numel(), groups.shape[1], block),
        num_warps=max(1, block // 512),
        **launch_options(experts.device),
    )


@triton.jit
def _ranked(
    scores: tl.tensor,
    eligible: tl.tensor,
    everyone: tl.tensor,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
) -> tl.tensor:
    """The rank of each of the `CHOSEN` best scores that are eligible, and `CHOSEN` for the rest."""
    # Integers in the order of the scores, in which NaN has a place too and both zeros are one.
    bits = scores.to(tl.int32, bitcast=True)
    keys = tl.where(eligible, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), _TAKEN)
    ranks = tl.full(everyone.shape, CHOSEN, tl.int32)
    for rank in tl.static_range(CHOSEN):
        best = everyone == tl.min(tl.where(keys == tl.max(keys), everyone, COUNT))
        ranks, keys = tl.where(best, rank, ranks), tl.where(best, _TAKEN, keys)
    return ranks


@triton.jit
def _best_experts(
    logits: tl.tensor,
    expert_scales: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    token, everyone = tl.program_id(0), tl.arange(0, triton.next_power_of_2(COUNT))
    await_inputs(PDL)
    scores = tl.load(logits + token * COUNT + everyone, mask=everyone < COUNT, other=-float("inf"))
    ranks = _ranked(scores, everyone < COUNT, everyone, COUNT, CHOSEN)
    shares = tl.exp(scores - tl.max(scores))
    # By a product, so that a NaN among the others spoils the weights.
    total = tl.sum(shares * (ranks < CHOSEN).to(tl.float32) if RENORMALIZES else shares)
    if expert_scales is not None:
        shares *= tl.load(expert_scales + everyone, mask=everyone < COUNT, other=0.0).to(tl.float32)
    tl.store(experts + token * CHOSEN + ranks, everyone, mask=ranks < CHOSEN)
    tl.store(weights + token * CHOSEN + ranks, shares / total, mask=ranks < CHOSEN)


@triton.jit
def _best_experts_by_sigmoid(
    logits: tl.tensor,
    correction_bias: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    scale: float,
    COUNT: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    token, everyone = tl.program_id(0), tl.arange(0, triton.next_power_of_2(COUNT))
    exists = everyone < COUNT
    await_inputs(PDL)
    scores = tl.sigmoid(tl.load(logits + token * COUNT + everyone, mask=exists, other=0.0))
    merits, eligible = scores, exists
    if correction_bias is not None:
        merits += tl.load(correction_bias + everyone, mask=exists, other=0.0)
    if CHOSEN_GROUPS < GROUPS:
        groups = tl.arange(0, triton.next_power_of_2(GROUPS))
        # [groups, experts]. The padding experts belong to no group that exists.
        members = groups[:, None] == everyone[None, :] // (COUNT // GROUPS)
        own = tl.where(members, merits[None, :], -float("inf"))
        best = tl.max(own, 1)
        first = tl.min(tl.where(own == best[:, None], everyone[None, :], COUNT), 1)
        second = tl.max(tl.where(everyone[None, :] == first[:, None], -float("inf"), own), 1)
        kept = _ranked(best + second, groups < GROUPS, groups, GROUPS, CHOSEN_GROUPS)
        eligible = tl.max((members & (kept < CHOSEN_GROUPS)[:, None]).to(tl.int32), 0) > 0
    ranks = _ranked(merits, eligible, everyone, COUNT, CHOSEN)
    # By products, so that a NaN among the others spoils the weights.
    total = tl.sum(scores * (ranks < CHOSEN).to(tl.float32))
    shares = scores / (total + 1e-20) if RENORMALIZES else scores + total * 0.0
    tl.store(experts + token * CHOSEN + ranks, everyone, mask=ranks < CHOSEN)
    tl.store(weights + token * CHOSEN + ranks, shares * scale, mask=ranks < CHOSEN)


@triton.jit(do_not_specialize=["pairs", "stride"])
def _group(
    experts: tl.tensor,
    groups: tl.tensor,
    pairs: int,
    stride: int,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    expert = tl.program_id(0)
    row, found = groups + expert * stride, 0
    await_inputs(PDL)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        mine = (tl.load(experts + pair, mask=pair < pairs, other=-1) == expert).to(tl.int32)
        tl.store(row + found + tl.cumsum(mine, 0), pair, mask=mine > 0)
        found += tl.sum(mine)
    tl.store(row, found)
