"""Log-probabilities whose bits do not depend on the shards or the batch, on any device.

The softmax's total is a sum of integers. A logit and its token make one integer key, so that the
best tokens have one order, ties included.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.compat.custom_op import custom_op

# The largest logit weighs this much, which leaves room for 2 ** 22 tokens.
_UNIT = 2.0**40
_LOW, _NONE = 2**32 - 1, -(2**63)
# Keys take twice the memory of logits, so they are made for a few rows at a time.
_ROWS = 32


def _tallies(logits: Tensor, peaks: Tensor, tokens: Tensor, first: int, count: int) -> Tensor:
    return logits.new_empty((logits.shape[0], 2 + count), dtype=torch.int64)


@custom_op(_tallies)
def tally(logits: Tensor, peaks: Tensor, tokens: Tensor, first: int, count: int) -> Tensor:
    """For each row of a shard: its weight, its token's key, and its `count` best keys."""
    out, width = _tallies(logits, peaks, tokens, first, count), logits.shape[1]
    ids = torch.arange(first, first + width, device=logits.device)
    for start in range(0, len(logits), _ROWS):
        rows = slice(start, start + _ROWS)
        out[rows, 0] = ((logits[rows] - peaks[rows, None]).exp() * _UNIT).long().sum(1)
        keys = _in_order(logits[rows].view(torch.int32)).long() << 32 | _LOW - ids
        column = tokens[rows, None].long() - first
        own = keys.gather(1, column.clamp(0, width - 1))
        out[rows, 1:2] = torch.where((column >= 0) & (column < width), own, _NONE)
        padded = F.pad(keys, (0, count), value=_NONE) if width < count else keys
        out[rows, 2:] = padded.topk(count).values
    return out


def _scores(tallies: Tensor, peaks: Tensor) -> Tensor:
    return peaks.new_empty((tallies.shape[1], 2 * tallies.shape[2] - 3))


@custom_op(_scores)
def join_tallies(tallies: Tensor, peaks: Tensor) -> Tensor:
    """From all shards' tallies: the token's log-probability, the best ones, and their tokens."""
    best = tallies[..., 2:].transpose(0, 1).flatten(1).topk(tallies.shape[2] - 2).values
    keys = torch.cat([tallies[..., 1:2].amax(0), best], dim=1)
    logits = _in_order((keys >> 32).int()).view(torch.float32).double()
    logits = torch.where(keys == _NONE, -torch.inf, logits)
    total = (tallies[..., :1].sum(0).double() / _UNIT).log()
    return torch.cat([(logits - peaks[:, None] - total).float(), (_LOW - (best & _LOW)).float()], 1)


def _in_order(bits: Tensor) -> Tensor:
    """Turns a float32's bits into an int32 with the float's order, and back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
