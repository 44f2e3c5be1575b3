"""What runs on the device, as plain functions. A mode compiles or captures them."""

import itertools
from typing import NamedTuple

from torch import Tensor

from graphfence.inference.kernels.ops import Batch
from graphfence.inference.layers.base import State
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.buffers import Choosing, StepInputs
from graphfence.inference.runtime.scores import column_of, score
from graphfence.inference.runtime.slots import Adjustments, Slots


class SamplingFlags(NamedTuple):
    """What at least one row of a step needs, beyond its largest logit."""

    draws: bool = False
    cuts: bool = False
    adjusts: bool = False
    logprobs: bool = False


ALL_NEEDS = [
    SamplingFlags(draws, cuts, adjusts, logprobs)
    for adjusts, logprobs, draws, cuts in itertools.product((False, True), repeat=4)
    if draws or not cuts
]


def forward(
    decoder: Decoder,
    given: StepInputs,
    slots: Slots,
    states: list[State],
    tables: list[Tensor],
    table_of_layer: tuple[int, ...],
    history: Tensor | None,
) -> Tensor:
    last, tokens, located = (slots.last_tokens, slots.last_positions), given.tokens, []
    # The tokens pass through each, so that no compiler moves one after the embedding.
    for table, first_pages in zip(tables, given.first_pages, strict=True):
        tokens, positions, rows = decoder.ops.locate(
            tokens, given.positions, given.slots, *last, table, first_pages
        )
        rest = given.layout, table, given.arrivals, first_pages
        located.append(Batch(tokens, positions, given.slots, rows, *rest))
    if history is not None:
        history[located[0].rows] = tokens
    return decoder(tokens, [located[table] for table in table_of_layer], states)


def choose(
    decoder: Decoder,
    hidden: Tensor,
    rows: Choosing,
    slots: Slots,
    adjustments: Adjustments | None,
    needs: SamplingFlags,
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
        column, held = column_of(rows.chosen, first, logits.shape[1])
        adjustments.counts[rows.slots, column] += 2 * held.int()
    if needs.logprobs:
        rows.scores.copy_(score(decoder, logits, rows.chosen))
    return logits
