"""Prepares a model for `--exact`: chooses the chunks of its sums, and refuses what cannot work."""

from dataclasses import replace

import torch

from graphfence.errors import InputError
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.kernels.linear import exact_sums
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.ops import MAX_TUNED_TERMS
from graphfence.inference.layers.shard import ExactChunks
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.models.spec import Spec
from graphfence.inference.scheduling.plan import STEP_TOKENS


def exact_spec(spec: Spec, tuned: bool) -> Spec:
    """The model with its `ExactChunks`, for the tuned kernels or for the reference ops.

    Long chunks are faster, but each rank needs at least one. So the chunk is halved until the
    smallest MLP can be split as many ways as the heads can, or until it would get too short.
    """
    heads = max(layer.mixer.heads for layer in spec.layers)
    smallest = min(each.intermediate_size for layer in spec.layers for each in layer.feed_forwards)
    chunk = 256 if tuned else exact_sums.CHUNK
    for ranks, shortest in ((heads, 64), (min(heads, 8), 16)) if tuned else ((heads, 1),):
        while chunk > shortest and -(-smallest // chunk) < ranks:
            chunk //= 2
    exact = ExactChunks(mlp=chunk, head_limit=None if tuned else exact_sums.CHUNK)
    # The bias and the residual are two more terms.
    terms = max(each.exact_terms(exact) for each in spec.sublayers) + 2
    if terms > (most := MAX_TUNED_TERMS if tuned else exact_sums.MAX_TERMS):
        raise InputError(
            f"this model cannot be exact: one of its sums has {terms} parts, "
            f"and fixed point has room for {most}"
        )
    return replace(spec, exact=exact)


def require_whole_words(weights: Weights) -> None:
    """The tuned kernels read a quantized matrix from the start of each chunk, 8 columns a word."""
    if weights.repack or weights.quantized:
        for parameter in weights.spec.parameters(weights.spec.shards(1)[0]).values():
            if parameter.chunk % 8:
                raise InputError(
                    "--exact on a GPU needs a head width that is a multiple of 8 for quantized "
                    f"weights, and this model's is {parameter.chunk}: use 16-bit weights, or "
                    "--device cpu"
                )


def require_fixed_order(decoder: Decoder) -> None:
    """Tests that the GPU's tensor cores add a small tile and a large one in the same order.

    They use different instructions for the two, and no manual promises that the results agree.
    """
    linear = next(each for each in decoder.modules() if isinstance(each, Linear) and each.chunk)
    generator = torch.Generator(decoder.device).manual_seed(0)
    x = torch.empty((STEP_TOKENS, linear.shape[1]), device=decoder.device, dtype=decoder.dtype)
    x.normal_(std=16, generator=generator)
    few, many = (
        decoder.ops.project(rows, linear, None, 1.0, partial=True)[:8] for rows in (x[:8], x)
    )
    agree = (few.nan_to_num() == many.nan_to_num()).all()
    if not decoder.group.stack(agree.int()[None]).all():
        raise InputError(
            "this GPU cannot be exact, since its tensor cores add large and small tiles in "
            "different orders: leave out --exact, or use --device cpu"
        )
