"""Puts a rank's decoder together: kernels, collectives and weights."""

import logging

import torch
from torch import Tensor

from graphfence.errors import GraphfenceError
from graphfence.inference.checkpoints.load import load_shard
from graphfence.inference.checkpoints.weights import Weights
from graphfence.inference.kernels.ops import SMALL_BATCH, Ops
from graphfence.inference.kernels.reference import Reference, reference
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.job import Place
from graphfence.inference.runtime.memory import require_memory
from graphfence.inference.runtime.modes import MODE_CLASSES
from graphfence.inference.runtime.options import Options
from graphfence.inference.runtime.runner import Runner
from graphfence.parallel.symmetric import symmetric_obstacle, verified_buffer

log = logging.getLogger(__name__)


@torch.inference_mode(False)
def load_decoder(weights: Weights, options: Options, place: Place) -> Decoder:
    spec, dtype = weights.spec, options.torch_dtype
    require_memory(weights, place.group.size, place.device, dtype)
    buffer = _symmetric_buffer(spec.width, options, place)
    decoder = Decoder(spec, place.group, _ops(options), place.device, dtype, buffer, deferred=True)
    load_shard(decoder, weights)
    return decoder


def make_runner(decoder: Decoder, mode: str, keeps_logits: bool = False) -> Runner:
    """Several runners may share a decoder. Each has its own cache."""
    return Runner(decoder, MODE_CLASSES[mode](decoder.device), keeps_logits)


def _ops(options: Options) -> Ops:
    if options.device == "cpu":
        return reference
    # Triton comes only with CUDA builds of PyTorch.
    from graphfence.inference.kernels import tuned

    return tuned if options.tuned else Reference(tuned.attend, tuned.expert_linear)


def _symmetric_buffer(width: int, options: Options, place: Place) -> Tensor | None:
    if place.group.name is None or not options.tuned or options.collectives in ("nccl", "gloo"):
        return None
    try:
        asked = options.collectives == "symmetric"
        if reason := symmetric_obstacle(place.group, place.device, may_share_gpu=asked):
            raise GraphfenceError(reason)
        return verified_buffer((SMALL_BATCH, width), place.group, place.device)
    except GraphfenceError as error:
        if options.collectives == "symmetric":
            raise
        if place.group.rank == 0:
            log.warning("using NCCL: %s", error)
        return None
