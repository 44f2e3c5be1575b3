"""The scores and the logits that a step's chunks have asked for. These do wait for the device."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from graphfence.inference.runtime.passes import Passes
from graphfence.inference.runtime.scores import score
from graphfence.inference.runtime.transfers import upload
from graphfence.inference.scheduling.plan import Chunk, Plan

# How many of a prompt's tokens have their logits made at once.
_AT_ONCE = 256


def of_prompts(model: Passes, plan: Plan) -> tuple[dict[int, list[list[float]]], dict[int, Tensor]]:
    """Both by the place of the chunk in the plan, whose forward pass has just run."""
    scores, logits, first = {}, {}, len(plan.decodes)
    for place, chunk in enumerate(plan.chunks):
        if chunk.scored:
            parts = _logits_of(model, first, len(chunk.scored), partial(_score, model, chunk))
            scores[place] = parts.tolist()
        if chunk.keeps_logits:
            logits[place] = _logits_of(
                model, first, len(chunk.tokens), lambda part, _: model.decoder.gather(part)
            )
        first += len(chunk.tokens)
    return scores, logits


def _logits_of(
    model: Passes, first: int, count: int, use: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    parts = []
    for start in range(0, count, _AT_ONCE):
        real = min(_AT_ONCE, count - start)
        index = torch.arange(model.buffers.size(real, True), device=model.decoder.device)
        index = (index + start).clamp(max=count - 1)
        logits = model.decoder.logits(model.buffers.hidden[first + index])
        parts.append(use(logits, index)[:real].cpu())
    return torch.cat(parts)


def _score(model: Passes, chunk: Chunk, logits: Tensor, index: Tensor) -> Tensor:
    tokens = upload(chunk.scored, np.int32, logits.device)[index]
    return score(model.decoder, logits, tokens)
