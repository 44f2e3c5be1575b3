"""What each family calls the tensors of a layer. A name ends before `.weight` or `.bias`."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Names:
    """Projections that are given one name lie one below the other in that tensor."""

    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    mlp_norm: str = "post_attention_layernorm"
    router: str = "mlp.gate"
    # Expert 7's gate is `{experts}.7.{expert[0]}`, and then come its up and down projections.
    experts: str = "mlp.experts"
    expert: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # Other spellings of a part of a name, with ours.
    aliases: tuple[tuple[str, str], ...] = ()
    # Whether the tensors of all experts are [experts, inputs, outputs], gate and up in turns.
    interleaved: bool = False


_GRANITE_ALIASES = (
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
    ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    ("block_sparse_moe.router.weight", "block_sparse_moe.router.layer.weight"),
)
_GRANITE = Names(
    gate_up=("shared_mlp.input_linear",),
    down="shared_mlp.output_linear",
    router="block_sparse_moe.router.layer",
    experts="block_sparse_moe.experts",
    aliases=_GRANITE_ALIASES,
)
_NAMES = {
    "gemma3_text": Names(
        mlp_norm="pre_feedforward_layernorm",
        aliases=(
            ("language_model.model.", "model."),
            ("model.language_model.", "model."),
            ("language_model.lm_head.", "lm_head."),
        ),
    ),
    "gpt_oss": Names(router="mlp.router", interleaved=True),
    "granitemoe": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "mixtral": Names(
        router="block_sparse_moe.gate",
        experts="block_sparse_moe.experts",
        expert=("w1", "w3", "w2"),
        aliases=((".mlp.", ".block_sparse_moe."),),
    ),
    "phi3": Names(qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",)),
}


def names_of(family: str) -> Names:
    return _NAMES.get(family, Names())
