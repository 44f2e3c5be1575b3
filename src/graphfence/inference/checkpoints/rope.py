"""A config's RoPE, and the context that it reaches."""

from typing import Any

import torch

from graphfence.errors import InputError
from graphfence.inference.checkpoints.fields import require_among
from graphfence.inference.models.spec import Rope

ROPE_TYPES = ("default", "linear", "llama3", "yarn")
NO_ROPE = Rope(())


def default_frequencies(theta: float, width: int) -> tuple[float, ...]:
    exponents = torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width
    return tuple((1.0 / theta**exponents).tolist())


def head_width_of(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def read_rope(config: Any, layer_type: str | None = None, partial: bool = False) -> Rope:
    """With a `layer_type` for a config that has a RoPE for each. Only Phi-3's may be `partial`."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, width = rope.get("rope_type"), head_width_of(config)
    kinds = ("default", "longrope") if partial else ROPE_TYPES
    require_among("in rope_parameters or rope_scaling, rope_type", kind, kinds)
    share = rope.get("partial_rotary_factor", 1)
    if width % 2 or not (share == 1 or (partial and 0 < share < 1)):
        raise InputError(
            f"RoPE on {share} of a head of {width} is not supported in this family: "
            "see head_dim, and partial_rotary_factor in rope_parameters"
        )
    if kind == "default":
        return Rope(default_frequencies(rope["rope_theta"], int(width * share)))
    # These functions fail on the None that Mixtral's and Ministral's configs leave here.
    config.head_dim = width
    frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    return Rope(tuple(frequencies.tolist()), float(scale))


def context_of(config: Any) -> int:
    ropes = config.rope_parameters
    rope, context = ropes.get("full_attention", ropes), config.max_position_embeddings
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        # Qwen's recipe for long contexts adds yarn and leaves max_position_embeddings alone.
        return max(context, int(rope["factor"] * rope["original_max_position_embeddings"]))
    if rope.get("rope_type") == "longrope" and rope["short_factor"] != rope["long_factor"]:
        # One token more, and transformers computes the whole sequence again with other frequencies.
        return min(context, rope["original_max_position_embeddings"])
    return context
