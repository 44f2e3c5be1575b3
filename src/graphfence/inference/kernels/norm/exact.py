"""Norms, softmax and activations on a CPU, with bits that depend on one row alone.

Of PyTorch's functions only `exp` and `sqrt` are used, which treat every element alike: `silu` and
its kind compute the end of a row in another way. All work in float64, and return float32.
"""

import math

from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.linear.exact_sums import in_order


def like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@custom_op(lambda x: x.new_empty((*x.shape[:-1], 1)), prefix="exact_")
def row_sums(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], 1)).copy_(in_order(x))


@custom_op(like, prefix="exact_")
def inverse_root(x: Tensor) -> Tensor:
    return like(x).copy_(1 / x.double().sqrt())


@custom_op(like, prefix="exact_")
def softmax(x: Tensor) -> Tensor:
    weights = (x.double() - x.amax(-1, keepdim=True)).exp()
    return like(x).copy_(weights / in_order(weights))


@custom_op(like, prefix="exact_")
def normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.double()
    return like(x).copy_(wide / (in_order(wide * wide) / x.shape[-1] + eps).sqrt() * weight)


@custom_op(like, prefix="exact_")
def soft_cap(logits: Tensor, cap: float) -> Tensor:
    decay = (-2 * logits.double().abs() / cap).exp()
    return like(logits).copy_((cap * (1 - decay) / (1 + decay)).copysign(logits))


@custom_op(like, prefix="exact_")
def activate(gate: Tensor, up: Tensor, kind: str, alpha: float, limit: float) -> Tensor:
    out, gate, up = like(gate), gate.double(), up.double()
    inner = gate
    if kind == "gelu":
        # (1 + tanh(y)) / 2 is sigmoid(2 y).
        inner = 2 * math.sqrt(2 / math.pi) * (gate + 0.044715 * gate * gate * gate)
    elif kind == "clamped":
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + 1
        inner = alpha * gate
    elif kind == "sigmoid":
        return out.copy_(up / (1 + (-gate).exp()))
    return out.copy_(gate / (1 + (-inner).exp()) * up)
