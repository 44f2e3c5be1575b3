"""An embedding lookup in one rank's rows of the table."""

import torch
import torch.nn.functional as F
from torch import Tensor


def lookup(tokens: Tensor, table: Tensor, first: int) -> Tensor:
    """Rows of a table that starts at token `first`, and zeros for tokens that it lacks."""
    local = tokens - first
    held = (local >= 0) & (local < table.shape[0])
    return torch.where(held[..., None], F.embedding(local * held, table), 0)
