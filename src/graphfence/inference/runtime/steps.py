"""What runs on the device, as plain functions. A mode compiles or captures them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.inference.kernels.ops import Batch
from graphfence.inference.models.decoder import Cache, Decoder
from graphfence.inference.runtime.buffers import Choosing, Given
from graphfence.inference.runtime.slots import Adjustments, Slots
from graphfence.inference.scheduling.request import MAX_LOGPROBS


class Needs(NamedTuple):
    """What at least one row of a step needs, beyond its largest logit."""

    draws: bool = False
    cuts: bool = False
    adjusts: bool = False
    logprobs: bool = False


def forward(decoder: Decoder, given: Given, slots: Slots, cache: Cache, table: Tensor) -> Tensor:
    last = slots.last_tokens, slots.last_positions
    tokens, positions, rows = decoder.ops.locate(
        given.tokens, given.positions, given.slots, *last, table, given.first_pages
    )
    rest = given.layout, table, given.arrivals, given.first_pages
    batch = Batch(tokens, positions, given.slots, rows, *rest)
    return decoder(batch, cache)


def choose(
    decoder: Decoder,
    hidden: Tensor,
    rows: Choosing,
    slots: Slots,
    adjustments: Adjustments | None,
    needs: Needs,
) -> Tensor:
    """Picks each row's next token, moves its slot on, and returns this rank's logits.

    Ranks exchange their best candidates and take the best of those, so they cannot disagree.
    Only a cut needs the whole vocabulary.
    """
    ops, first = decoder.ops, decoder.first_token
    scores = logits = decoder.logits(hidden)
    if adjustments is not None:
        tables = (adjustments.counts, adjustments.bias, adjustments.allowed)
        scores = ops.adjust(logits, first, rows.slots, slots.settings, *tables)
    floor = None
    if needs.cuts:
        floor = ops.threshold(decoder.gather(scores), rows.slots, slots.settings)
    keys = slots.noise_keys if needs.draws else None
    best = ops.best_token(
        scores, first, floor, rows.slots, slots.settings, keys, slots.last_positions
    )
    candidates = decoder.group.stack(best)
    ops.advance(candidates, rows.slots, slots.last_tokens, slots.last_positions, rows.chosen)
    if adjustments is not None:
        column, held = _column(rows.chosen, first, logits.shape[1])
        adjustments.counts[rows.slots, column] += 2 * held.int()
    if needs.logprobs:
        rows.scores.copy_(score(decoder, logits, rows.chosen))
    return logits


def score(decoder: Decoder, logits: Tensor, tokens: Tensor) -> Tensor:
    """For each row: its token's log-probability, the `MAX_LOGPROBS` best, and their tokens.

    A small vocabulary leaves some of the best at minus infinity.
    """
    first, width = decoder.first_token, logits.shape[1]
    column, held = _column(tokens, first, width)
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


def _column(tokens: Tensor, first: int, width: int) -> tuple[Tensor, Tensor]:
    """A column of this rank's logits for each token, and whether it is that token's."""
    column = tokens.long() - first
    held = (column >= 0) & (column < width)
    return column * held, held
