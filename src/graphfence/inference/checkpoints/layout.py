"""Which block of which checkpoint tensor a rank holds, and in which of the decoder's parameters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from graphfence.distributed.plan import Shard
from graphfence.inference.checkpoints.names import Names, names_of
from graphfence.inference.models.spec import Experts, LayerSpec, Spec, features

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
# A projection's outputs or inputs: how many there are, and those that the rank holds, in order.
_Outputs = tuple[int, Sequence[range]]
_Inputs = tuple[int, range]


@dataclass(frozen=True, slots=True)
class Piece:
    """`block` of the tensor `name`. The pieces of one `parameter` fill its rows in order."""

    parameter: str
    name: str
    shape: tuple[int, ...]
    block: tuple[range, ...]
    # What is added to the stored values.
    offset: float = 0.0


def pieces(spec: Spec, shard: Shard) -> Iterator[Piece]:
    table = ((spec.vocabulary, spec.width), (shard.vocabulary, range(spec.width)))
    yield Piece("embedding.weight", EMBEDDING, *table)
    for index, layer in enumerate(spec.layers):
        for piece in _layer(spec, layer, shard, names_of(spec.family)):
            parameter = f"layers.{index}.{piece.parameter}"
            yield replace(piece, parameter=parameter, name=f"model.layers.{index}.{piece.name}")
    yield _norm("norm", "model.norm", spec.width, spec)
    if not spec.tied:
        yield Piece("head.weight", HEAD, *table)


def _layer(spec: Spec, own: LayerSpec, shard: Shard, names: Names) -> Iterator[Piece]:
    if own.norms_before:
        yield _norm("attention_norm", "input_layernorm", spec.width, spec)
        yield _norm("mlp_norm", names.mlp_norm, spec.width, spec)
    if own.norms_after:
        yield _norm("attention_out_norm", "post_attention_layernorm", spec.width, spec)
        yield _norm("mlp_out_norm", "post_feedforward_layernorm", spec.width, spec)
    yield from _attention(spec, own, shard, names)
    if own.dense:
        modules = (*names.gate_up, names.down)
        yield from _mlp("", modules, spec.width, (spec.mlp, shard.mlp), spec.mlp_bias)
    if own.experts is not None:
        yield from _experts(own.experts, spec.width, shard, names)


def _attention(spec: Spec, own: LayerSpec, shard: Shard, names: Names) -> Iterator[Piece]:
    queries, kvs = spec.heads * spec.head_width, spec.kv_heads * spec.head_width
    query, kv = features(shard.query, spec), features(shard.kv, spec)
    if own.head_norms:
        yield _norm("query_norm", "self_attn.q_norm", spec.head_width, spec)
        yield _norm("key_norm", "self_attn.k_norm", spec.head_width, spec)
    if own.norms_across_heads:
        yield Piece("query_norm", "self_attn.q_norm.weight", (queries,), (query,))
        yield Piece("key_norm", "self_attn.k_norm.weight", (kvs,), (kv,))
    if own.sinks:
        yield Piece("sinks", "self_attn.sinks", (spec.heads,), (shard.query,))
    pairs, whole = len(own.rope.frequencies), range(spec.width)
    outputs = [
        (queries, _in_rotation_order(query, spec.head_width, pairs)),
        (kvs, _in_rotation_order(kv, spec.head_width, pairs)),
        (kvs, [kv]),
    ]
    yield from _matrix("qkv", names.qkv, outputs, (spec.width, whole), spec.qkv_bias)
    out = [(spec.width, [whole])]
    yield from _matrix("out", ["self_attn.o_proj"], out, (queries, query), spec.out_bias)


def _in_rotation_order(rows: range, width: int, pairs: int) -> list[range]:
    """The ops pair a row with the one half a head on. Partial RoPE pairs it with one `pairs` on.

    Queries and keys are reordered alike, which leaves their products as they were.
    """
    if pairs in (0, width // 2):
        return [rows]
    middle = pairs + width // 2
    parts = ((0, pairs), (2 * pairs, middle), (pairs, 2 * pairs), (middle, width))
    return [range(head + start, head + stop) for head in rows[::width] for start, stop in parts]


def _experts(experts: Experts, width: int, shard: Shard, names: Names) -> Iterator[Piece]:
    everyone = [(experts.count, [range(experts.count)])]
    yield from _matrix("router", [names.router], everyone, (width, range(width)), experts.bias)
    for expert in range(experts.count):
        modules = [f"{names.experts}.{expert}.{name}" for name in names.expert]
        yield from _mlp("experts_", modules, width, (experts.mlp, shard.experts), experts.bias)


def _mlp(
    prefix: str, modules: Sequence[str], width: int, inner: _Inputs, bias: bool
) -> Iterator[Piece]:
    """The last of the `modules` is the down projection."""
    whole, halves = range(width), [(inner[0], [inner[1]])] * 2
    yield from _matrix(f"{prefix}gate_up", modules[:-1], halves, (width, whole), bias)
    yield from _matrix(f"{prefix}down", modules[-1:], [(width, [whole])], inner, bias)


def _matrix(
    matrix: str, modules: Sequence[str], outputs: Sequence[_Outputs], inputs: _Inputs, bias: bool
) -> Iterator[Piece]:
    """Each of the `outputs` has a module of its own, or one module has them all."""
    sizes = [size for size, _ in outputs]
    if len(modules) == len(outputs):
        places = [(module, size, 0) for module, size in zip(modules, sizes, strict=True)]
    else:
        places = [(modules[0], sum(sizes), first) for first in accumulate(sizes[:-1], initial=0)]
    for (module, size, first), (_, parts) in zip(places, outputs, strict=True):
        for part in parts:
            rows = range(first + part.start, first + part.stop)
            shape, block = (size, inputs[0]), (rows, inputs[1])
            yield Piece(f"{matrix}.weight", f"{module}.weight", shape, block)
            if bias:
                yield Piece(f"{matrix}.bias", f"{module}.bias", shape[:1], block[:1])


def _norm(parameter: str, name: str, width: int, spec: Spec) -> Piece:
    return Piece(parameter, f"{name}.weight", (width,), (range(width),), spec.norm_offset)
