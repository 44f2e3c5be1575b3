"""Puts a rank's decoder together: kernels, collectives and weights."""

import logging
from types import ModuleType

import torch
from torch import Tensor

from graphfence.errors import GraphfenceError
from graphfence.inference.checkpoints.checkpoint import Weights
from graphfence.inference.checkpoints.load import load_shard
from graphfence.inference.engine.job import Place
from graphfence.inference.engine.memory import require_memory
from graphfence.inference.engine.modes import MODE_CLASSES
from graphfence.inference.engine.options import Options
from graphfence.inference.engine.request import MAX_BATCH
from graphfence.inference.engine.runner import Runner
from graphfence.inference.kernels import reference
from graphfence.inference.models.decoder import Decoder
from graphfence.parallel.symmetric import symmetric_obstacle, verified_buffer

log = logging.getLogger(__name__)


@torch.inference_mode(False)
def load_decoder(weights: Weights, options: Options, place: Place) -> Decoder:
    spec, dtype = weights.spec, options.torch_dtype
    require_memory(spec, place.group.size, place.device, dtype)
    buffer = _symmetric_buffer(spec.width, options, place)
    decoder = Decoder(spec, place.group, _ops(options), place.device, dtype, buffer)
    load_shard(decoder, weights)
    return decoder


def make_runner(decoder: Decoder, mode: str) -> Runner:
    """Several runners may share a decoder. Each has its own cache."""
    return Runner(decoder, MODE_CLASSES[mode](decoder.device))


def _ops(options: Options) -> ModuleType:
    if not options.tuned:
        return reference
    # Triton comes only with CUDA builds of PyTorch.
    from graphfence.inference.kernels import tuned

    return tuned


def _symmetric_buffer(width: int, options: Options, place: Place) -> Tensor | None:
    if place.group.name is None or not options.tuned or options.collectives in ("nccl", "gloo"):
        return None
    try:
        asked = options.collectives == "symmetric"
        if reason := symmetric_obstacle(place.group, place.device, may_share_gpu=asked):
            raise GraphfenceError(reason)
        return verified_buffer((MAX_BATCH, 1, width), place.group, place.device)
    except GraphfenceError as error:
        if options.collectives == "symmetric":
            raise
        if place.group.rank == 0:
            log.warning("using NCCL: %s", error)
        return None
