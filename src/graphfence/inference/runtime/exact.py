"""Where `--exact` cuts a model's sums. The cuts follow the model, and never the rank count."""

from dataclasses import replace
from typing import Any

import torch

from graphfence.errors import InputError
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.kernels.linear import exact_sums
from graphfence.inference.kernels.ops import MAX_TUNED_TERMS
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.models.spec import Spec
from graphfence.inference.scheduling.plan import STEP_TOKENS


def exact_spec(spec: Spec, tuned: bool) -> Spec:
    """Long chunks are faster, and there must be one for each rank."""
    chunk, experts = 256 if tuned else exact_sums.CHUNK, spec.experts
    narrowest = min(spec.mlp, experts.mlp) if experts else spec.mlp
    steps = ((spec.heads, 64), (min(spec.heads, 8), 16)) if tuned else ((spec.heads, 1),)
    for ranks, shortest in steps:
        while chunk > shortest and -(-narrowest // chunk) < ranks:
            chunk //= 2
    terms = max(spec.heads, -(-spec.mlp // chunk))
    if experts is not None:
        terms = max(terms, experts.chosen * (-(-experts.mlp // chunk) + experts.bias))
    # The bias and the residual are terms too.
    if terms + 2 > (most := MAX_TUNED_TERMS if tuned else exact_sums.MAX_TERMS):
        raise InputError(
            f"this model cannot be exact: one of its sums has {terms + 2} parts, "
            f"and fixed point has room for {most}"
        )
    return replace(spec, mlp_chunk=chunk)


def require_whole_words(weights: Weights, tuned: bool) -> None:
    """A kernel reads a narrow matrix from the start of each head, 8 columns to a word."""
    width = weights.spec.head_width
    if tuned and width % 8 and (weights.repack or weights.quantized):
        raise InputError(
            f"--exact on a GPU needs a head width that is a multiple of 8 for narrow weights, and "
            f"this model's is {width}: use 16-bit weights, or --device cpu"
        )


def cut_sums(decoder: Decoder, tuned: bool) -> None:
    """Gives a chunk to each matrix whose columns are divided among the ranks."""
    width = decoder.spec.head_width
    longest = width if tuned else min(width, exact_sums.CHUNK)
    of_a_head = next(chunk for chunk in range(longest, 0, -1) if width % chunk == 0)
    layer: Any
    for layer in decoder.layers:
        layer.out.chunk = of_a_head
        if layer.dense:
            layer.down.chunk = decoder.spec.mlp_chunk
        if layer.experts is not None:
            layer.experts_down.chunk = decoder.spec.mlp_chunk


def require_fixed_order(decoder: Decoder) -> None:
    """A card has other instructions for large tiles, and no manual says that they add alike."""
    layer: Any = decoder.layers[0]
    generator = torch.Generator(decoder.device).manual_seed(0)
    x = torch.empty((STEP_TOKENS, layer.out.shape[1]), device=decoder.device, dtype=decoder.dtype)
    x.normal_(std=16, generator=generator)
    few, many = (decoder.ops.project(rows, layer.out, None, 1.0)[:8] for rows in (x[:8], x))
    agree = (few.nan_to_num() == many.nan_to_num()).all()
    if not decoder.group.stack(agree.int()[None]).all():
        raise InputError(
            "this GPU cannot be exact, since its tensor cores add large and small tiles in "
            "different orders: leave out --exact, or use --device cpu"
        )
