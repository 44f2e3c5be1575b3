"""The ops in plain PyTorch: their definition, and what runs on a CPU and in float32.

`hidden`, the residual stream, is float32 [batch, tokens, width] whatever the weights are.
`positions` is int64 [batch]: where each sequence's first token of this call stands.
`keys` and `values` are one layer's cache, [batch, KV heads, capacity, head width].
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.inference.kernels import noise
from graphfence.parallel.lookup import lookup

READS_ONLY_LIVE_ROWS = False


def embed(tokens: Tensor, table: Tensor, first: int, scale: float) -> Tensor:
    return lookup(tokens, table, first).float() * scale


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    x = x.float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain).to(gain.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, columns = weight.shape
    if not x.is_cpu or x.dtype != torch.float32 or x.numel() != columns:
        return F.linear(x, weight, bias)
    # On some CPUs MKL gives a matrix-vector product one thread, and a batch of them all.
    # Its fast path needs the strides that transposing gives the vector.
    blocks = weight.view(math.gcd(rows, 16), -1, columns)
    out = torch.bmm(blocks, x.view(1, columns).T.expand(len(blocks), -1, -1)).view(1, 1, rows)
    return out if bias is None else out + bias


def token_positions(positions: Tensor, tokens: int) -> Tensor:
    return positions[:, None] + torch.arange(tokens, device=positions.device)


def rotate_and_cache(
    projected: Tensor,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    eps: float,
    rotation: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    """Caches the k and v of [q | k | v], and returns q as [batch, tokens, heads, width].

    A row of `rotation` holds the cosines of one position, then the sines.
    """
    batch, kv_heads, _, width = keys.shape
    heads = projected.unflatten(-1, (-1, width))
    query, key, value = heads.split([heads.shape[2] - 2 * kv_heads, kv_heads, kv_heads], dim=2)
    if query_gain is not None and key_gain is not None:
        query, key = rms_norm(query, query_gain, eps), rms_norm(key, key_gain, eps)
    where = token_positions(positions, projected.shape[1])
    cos, sin = rotation[where][:, :, None].chunk(2, dim=-1)

    def rotate(x: Tensor) -> Tensor:
        low, high = x.chunk(2, dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)

    sequence = torch.arange(batch, device=keys.device)[:, None]
    keys[sequence, :, where] = rotate(key)
    values[sequence, :, where] = value
    return rotate(query)


def qkv(
    hidden: Tensor,
    gain: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    query_gain: Tensor | None,
    key_gain: Tensor | None,
    eps: float,
    rotation: Tensor,
    positions: Tensor,
    keys: Tensor,
    values: Tensor,
) -> Tensor:
    projected = linear(rms_norm(hidden, gain, eps), weight, bias)
    return rotate_and_cache(projected, query_gain, key_gain, eps, rotation, positions, keys, values)


def attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
    group: int,
    skipped: int,
) -> Tensor:
    """Causal attention over the last `window` tokens (0: all), as [batch, tokens, heads * width].

    Query head `h` uses KV head `(h + skipped) // group`: a shard may begin inside a group.
    """
    batch, tokens, heads, width = query.shape
    kv_heads, capacity = keys.shape[1:3]
    age = token_positions(positions, tokens)[:, None, :, None]
    age = age - torch.arange(capacity, device=keys.device)
    visible = (age >= 0) & (age < window) if window else age >= 0
    if kv_heads == 1:
        group, skipped = heads, 0
    if heads != kv_heads * group:
        query = F.pad(query, (0, 0, skipped, kv_heads * group - heads - skipped))
    # A single token's group stands in for the token dimension, so its KV head is read once.
    query = query.view(batch, kv_heads, group, width) if tokens == 1 else query.transpose(1, 2)
    mixed = F.scaled_dot_product_attention(
        query, keys, values, visible, scale=scale, enable_gqa=query.shape[1] != kv_heads
    )
    mixed = mixed.reshape(batch, 1, -1, width) if tokens == 1 else mixed.transpose(1, 2)
    return mixed[:, :, skipped : skipped + heads].flatten(2)


def swiglu(projected: Tensor) -> Tensor:
    gate, up = projected.chunk(2, dim=-1)
    return F.silu(gate) * up


def gate_up(
    hidden: Tensor, gain: Tensor, weight: Tensor, bias: Tensor | None, eps: float
) -> Tensor:
    return swiglu(linear(rms_norm(hidden, gain, eps), weight, bias))


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, scale: float
) -> Tensor:
    projected = linear(x, weight, bias).float() * scale
    return projected if residual is None else residual + projected


def head(hidden: Tensor, gain: Tensor, weight: Tensor, eps: float, scale: float) -> Tensor:
    return project(rms_norm(hidden, gain, eps), weight, None, None, scale)


def threshold(logits: Tensor, settings: Tensor) -> Tensor:
    """The least logit of each row that top-k and then top-p let through. Ties all pass.

    `settings` is float32 (temperature, top-k, top-p).
    """
    temperature, top_k, top_p = settings.unbind()
    ordered = logits.sort(dim=-1, descending=True).values
    last = (top_k.long().clamp(max=logits.shape[1]) - 1).expand(logits.shape[0], 1)
    in_top_k = ordered >= ordered.gather(1, last)
    mass = torch.exp((ordered - ordered[:, :1]) / temperature) * in_top_k
    above = mass.cumsum(-1) - mass
    in_top_p = (above < top_p * mass.sum(-1, keepdim=True)) | (top_p >= 1)
    return torch.where(in_top_k & in_top_p, ordered, torch.inf).amin(-1)


def best_token(
    logits: Tensor,
    first: int,
    floor: Tensor | None,
    settings: Tensor,
    seed: Tensor | None,
    positions: Tensor,
) -> Tensor:
    """float32 [batch, (score, token)]: the winner among logits that start at token `first`.

    With a seed the scores carry Gumbel noise, so that the winner of all shards is a draw from the
    softmax of the logits that reach `floor`.
    """
    scores = logits
    if seed is not None:
        sequence = torch.arange(logits.shape[0], device=logits.device)
        key = noise.mix(noise.mix(noise.mix(noise.mix(seed) + (seed >> 32)) + sequence) + positions)
        token = torch.arange(first, first + logits.shape[1], device=logits.device)
        scores = logits - settings[0] * torch.log(-torch.log(noise.uniform(key[:, None], token)))
    if floor is not None:
        scores = torch.where(logits >= floor[:, None], scores, -torch.inf)
    score, index = scores.max(dim=-1)
    return torch.stack([score, (index + first).float()], dim=-1)


def advance(candidates: Tensor, tokens: Tensor, positions: Tensor) -> None:
    """Makes the best of [ranks, batch, (score, token)] the next input. The lowest rank wins a tie.

    Where the scores are not finite the token is -1, for the host to report.
    """
    score, rank = candidates[..., 0].max(dim=0)
    token = candidates[..., 1].gather(0, rank[None])[0]
    tokens.copy_(torch.where(score.isfinite(), token.long(), -1)[:, None])
    positions.add_(1)
