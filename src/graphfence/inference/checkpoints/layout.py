"""Which block of which checkpoint tensor a rank holds, and in which of the decoder's parameters."""

from collections.abc import Iterator
from dataclasses import dataclass

from graphfence.inference.models.spec import LayerSpec, Spec, features
from graphfence.parallel.plan import Shard

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True, slots=True)
class Piece:
    """`block` of the tensor `name`. The pieces of one `parameter` fill its rows in order."""

    parameter: str
    name: str
    shape: tuple[int, ...]
    block: tuple[range, ...]


def pieces(spec: Spec, shard: Shard) -> Iterator[Piece]:
    table = ((spec.vocabulary, spec.width), (shard.vocabulary, range(spec.width)))
    yield Piece("embedding.weight", EMBEDDING, *table)
    for index, layer in enumerate(spec.layers):
        for piece in _layer(spec, layer, shard):
            parameter, name = (
                f"layers.{index}.{piece.parameter}",
                f"model.layers.{index}.{piece.name}",
            )
            yield Piece(parameter, name, piece.shape, piece.block)
    yield _norm("norm", "model.norm", spec.width)
    if not spec.tied:
        yield Piece("head.weight", HEAD, *table)


def _layer(spec: Spec, own: LayerSpec, shard: Shard) -> Iterator[Piece]:
    whole = (spec.width, range(spec.width))
    query = (spec.heads * spec.head_width, features(shard.query, spec))
    kv = (spec.kv_heads * spec.head_width, features(shard.kv, spec))
    mlp = (spec.mlp, shard.mlp)
    yield _norm("attention_norm", "input_layernorm", spec.width)
    yield _norm("mlp_norm", "post_attention_layernorm", spec.width)
    if own.head_norms:
        yield _norm("query_norm", "self_attn.q_norm", spec.head_width)
        yield _norm("key_norm", "self_attn.k_norm", spec.head_width)
    for layer, name, (outputs, rows), (inputs, columns), bias in (
        ("qkv", "self_attn.q_proj", query, whole, spec.qkv_bias),
        ("qkv", "self_attn.k_proj", kv, whole, spec.qkv_bias),
        ("qkv", "self_attn.v_proj", kv, whole, spec.qkv_bias),
        ("out", "self_attn.o_proj", whole, query, spec.out_bias),
        ("gate_up", "mlp.gate_proj", mlp, whole, spec.mlp_bias),
        ("gate_up", "mlp.up_proj", mlp, whole, spec.mlp_bias),
        ("down", "mlp.down_proj", whole, mlp, spec.mlp_bias),
    ):
        yield Piece(f"{layer}.weight", f"{name}.weight", (outputs, inputs), (rows, columns))
        if bias:
            yield Piece(f"{layer}.bias", f"{name}.bias", (outputs,), (rows,))


def _norm(parameter: str, name: str, width: int) -> Piece:
    return Piece(parameter, f"{name}.weight", (width,), (range(width),))
