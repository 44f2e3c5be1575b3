"""`ops.Activation` in float32, for the kernels that end in it."""

import triton
import triton.language as tl


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    if KIND == "silu":
        joined = gate * tl.sigmoid(gate) * up
    elif KIND == "sigmoid":
        joined = tl.sigmoid(gate) * up
    elif KIND == "gelu":
        # (1 + tanh(y)) / 2 is sigmoid(2 y), and the factor is 2 * sqrt(2 / pi).
        joined = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    else:
        # Not by `minimum`, which would turn NaN into a plausible number.
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        joined = gate * tl.sigmoid(gate * ALPHA) * (up + 1)
    return joined
