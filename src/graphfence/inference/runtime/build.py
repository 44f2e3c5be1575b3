"""Puts a rank's decoder together: kernels, collectives and weights."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from graphfence.distributed.symmetric import symmetric_obstacle, verified_buffer
from graphfence.errors import GraphfenceError, InputError
from graphfence.inference.checkpoints.load import load_shard
from graphfence.inference.checkpoints.quantized.kv_cache import has_fp8_cache
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.kernels.batch import SMALL_BATCH
from graphfence.inference.kernels.exact import Exact
from graphfence.inference.kernels.linear.formats import converts_fp8
from graphfence.inference.kernels.ops import Ops
from graphfence.inference.kernels.reference import Reference, reference
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.exact import exact_spec, require_fixed_order, require_whole_words
from graphfence.inference.runtime.job import Place
from graphfence.inference.runtime.memory import require_memory
from graphfence.inference.runtime.modes import MODE_CLASSES
from graphfence.inference.runtime.options import Options
from graphfence.inference.runtime.runner import Runner

log = logging.getLogger(__name__)


@torch.inference_mode(False)
def load_decoder(weights: Weights, options: Options, place: Place) -> Decoder:
    if options.exact:
        weights = replace(weights, spec=exact_spec(weights.spec, options.tuned))
        if options.tuned:
            require_whole_words(weights)
    spec, dtype = weights.spec, options.torch_dtype
    if has_fp8_cache(spec) and place.device.type == "cuda" and not converts_fp8(place.device):
        raise InputError(
            "--kv-cache-dtype fp8 needs an NVIDIA card of Ada's generation or later: leave it out"
        )
    require_memory(weights, place.group.size, place.device, dtype)
    buffer = _symmetric_buffer(spec.hidden_size, options, place)
    ops = _ops(options)
    decoder = Decoder(spec, place.group, ops, place.device, dtype, buffer, deferred=True)
    load_shard(decoder, weights)
    if options.exact and options.tuned:
        require_fixed_order(decoder)
    return decoder


def make_runner(decoder: Decoder, mode: str, keeps_logits: bool = False) -> Runner:
    """Several runners may share a decoder. Each has its own cache."""
    return Runner(decoder, MODE_CLASSES[mode](decoder.device), keeps_logits)


def _ops(options: Options) -> Ops:
    if options.device == "cpu":
        return Exact() if options.exact else reference
    # Triton comes only with CUDA builds of PyTorch.
    from graphfence.compat.triton_cache import settle_cache_keys
    from graphfence.inference.kernels import tuned

    settle_cache_keys(package="graphfence.inference.kernels")
    if options.tuned:
        return tuned
    return Reference(
        tuned.attend,
        tuned.expert_linear,
        delta_rule=tuned.delta_rule,
        attend_latents=tuned.attend_latents,
    )


def _symmetric_buffer(width: int, options: Options, place: Place) -> Tensor | None:
    if place.group.name is None or not options.tuned or options.collectives in ("nccl", "gloo"):
        return None
    try:
        asked = options.collectives == "symmetric"
        if reason := symmetric_obstacle(place.group, place.device, may_share_gpu=asked):
            raise GraphfenceError(reason)
        # An exact sum travels as three limbs.
        shape = (SMALL_BATCH, 3, width) if options.exact else (SMALL_BATCH, width)
        return verified_buffer(shape, place.group, place.device)
    except GraphfenceError as error:
        if options.collectives == "symmetric":
            raise
        if place.group.rank == 0:
            log.warning("using NCCL: %s", error)
        return None
