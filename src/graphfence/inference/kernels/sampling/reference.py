"""The ops that choose a token, in plain PyTorch."""

import torch
from torch import Tensor

from graphfence.inference.kernels.sampling import noise, ops


def adjust(
    logits: Tensor,
    first: int,
    slots: Tensor,
    settings: Tensor,
    counts: Tensor,
    bias: Tensor,
    allowed: Tensor,
    ends: Tensor,
    last_positions: Tensor,
) -> Tensor:
    own = settings[slots].T[..., None]
    penalized = logits
    if _may_penalize(own):
        used = counts[slots]
        repetition = torch.where(used > 0, own[ops.REPETITION], 1.0)
        penalized = torch.where(logits < 0, logits * repetition, logits / repetition)
        penalized = penalized - (used > 1) * own[ops.PRESENCE] - (used >> 1) * own[ops.FREQUENCY]
    bits = 1 << torch.arange(32, device=logits.device, dtype=torch.int32)
    is_early = last_positions[slots][:, None] < own[ops.ENDS_FROM]
    words = ~allowed[slots] | torch.where(is_early, ends[slots], 0)
    forbidden = (words[..., None] & bits).bool().flatten(1)
    adjusted = bias[slots].add_(penalized)
    adjusted.masked_fill_(forbidden[:, first : first + logits.shape[1]], -torch.inf)
    return torch.where(own[ops.ADJUSTS] > 0, adjusted, logits)


def _may_penalize(settings: Tensor) -> bool:
    """Penalties can cost a CPU more than a small model's step, and most masked steps have none.

    Only an eager CPU can look at the settings for free, and a dry run's fake tensors have none.
    """
    if torch.compiler.is_compiling() or not settings.is_cpu or type(settings) is not Tensor:
        return True
    has_count_penalty = (settings[ops.PRESENCE] != 0) | (settings[ops.FREQUENCY] != 0)
    return bool((has_count_penalty | (settings[ops.REPETITION] != 1)).any())


def threshold(logits: Tensor, slots: Tensor, settings: Tensor) -> Tensor:
    own = settings[slots].T[..., None]
    top_k, top_p = own[ops.TOP_K], own[ops.TOP_P]
    ordered = logits.sort(dim=-1, descending=True).values
    in_top_k = ordered >= ordered.gather(1, top_k.long().clamp(1, logits.shape[1]) - 1)
    mass = torch.exp((ordered - ordered[:, :1]) / own[ops.TEMPERATURE]) * in_top_k
    # Unlike `sum`, this adds in an order that does not follow the batch.
    running = mass.cumsum(-1)
    in_top_p = (running - mass < top_p * running[:, -1:]) | (top_p >= 1)
    kept = in_top_k & in_top_p & (mass >= own[ops.MIN_P])
    floor = torch.where(kept, ordered, torch.inf).amin(-1)
    return torch.where(top_k[:, 0] > 0, floor, -torch.inf)


def best_token(
    logits: Tensor,
    first: int,
    floor: Tensor | None,
    slots: Tensor,
    settings: Tensor,
    noise_keys: Tensor | None,
    last_positions: Tensor,
) -> Tensor:
    scores = logits
    if noise_keys is not None:
        key = noise.mix(noise_keys[slots] + last_positions[slots])
        token = torch.arange(first, first + logits.shape[1], device=logits.device)
        gumbel = -torch.log(-torch.log(noise.uniform(key[:, None], token)))
        scores = logits + settings[slots][:, ops.TEMPERATURE, None] * gumbel
    if floor is not None:
        scores = torch.where(logits < floor[:, None], -torch.inf, scores)
    score, index = scores.max(dim=-1)
    return torch.stack([score, (index + first).float()], dim=-1)


def advance(
    candidates: Tensor, slots: Tensor, last_tokens: Tensor, last_positions: Tensor, chosen: Tensor
) -> None:
    score, rank = candidates[..., 0].max(dim=0)
    token = candidates[..., 1].gather(0, rank[None])[0]
    token = torch.where(score.isfinite(), token.int(), -1)
    chosen.copy_(token)
    last_tokens[slots] = token
    last_positions[slots] = last_positions[slots] + (slots > 0)
