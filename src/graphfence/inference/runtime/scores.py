"""Log-probabilities, from logits that are spread over the ranks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.inference.kernels.sampling.exact_logprobs import join_tallies, tally
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.scheduling.request import MAX_LOGPROBS


def score(decoder: Decoder, logits: Tensor, tokens: Tensor) -> Tensor:
    """For each row: its token's log-probability, the `MAX_LOGPROBS` best, and their tokens.

    A small vocabulary leaves some of the best at minus infinity.
    """
    first, width = decoder.first_token, logits.shape[1]
    if decoder.spec.exact:
        peaks = decoder.group.stack(logits.amax(1)).amax(0)
        tallies = decoder.group.stack(tally(logits, peaks, tokens, first, MAX_LOGPROBS))
        return join_tallies(tallies, peaks)
    column, held = column_of(tokens, first, width)
    own = torch.where(held[:, None], logits.gather(1, column[:, None]), -torch.inf)
    padded = F.pad(logits, (0, MAX_LOGPROBS), value=-torch.inf) if width < MAX_LOGPROBS else logits
    best, columns = padded.topk(MAX_LOGPROBS)
    parts = [logits.logsumexp(1, keepdim=True), own, best, (columns + first).float()]
    everyone = decoder.group.stack(torch.cat(parts, dim=1)).transpose(0, 1)
    totals, own, best, candidates = everyone.split([1, 1, MAX_LOGPROBS, MAX_LOGPROBS], dim=2)
    total, (best, places) = totals.logsumexp(1), best.flatten(1).topk(MAX_LOGPROBS)
    return torch.cat(
        [own.amax(1) - total, best - total, candidates.flatten(1).gather(1, places)], 1
    )


def column_of(tokens: Tensor, first: int, width: int) -> tuple[Tensor, Tensor]:
    """A column of this rank's logits for each token, and whether it is that token's."""
    column = tokens.long() - first
    held = (column >= 0) & (column < width)
    return column * held, held
