"""The two passes of a step: the model's forward pass, and the sampling of the next tokens.

Both read their inputs from static buffers, so that a mode can compile or capture them.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from graphfence.inference.kernels.attention.long_rope import long_rope_rows
from graphfence.inference.kernels.batch import Batch
from graphfence.inference.kernels.sampling.ops import LOGPROB_TEMPERATURE
from graphfence.inference.kernels.sampling.processed import processed_logits
from graphfence.inference.layers.base import State
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.buffers import Buffers, SampledRows, StepInputs
from graphfence.inference.runtime.cache import PagedCache
from graphfence.inference.runtime.logprobs import logprobs
from graphfence.inference.runtime.modes import Eager, Function
from graphfence.inference.runtime.slots import Adjustments, Slots, column_of


class SamplingFlags(NamedTuple):
    """What at least one row of a step needs beyond an argmax. `Sampling` explains the names."""

    draws: bool = False
    cuts: bool = False
    adjusts: bool = False
    logprobs: bool = False


ALL_FLAGS = [
    SamplingFlags(draws, cuts, adjusts, logprobs)
    for adjusts, logprobs, draws, cuts in itertools.product((False, True), repeat=4)
    if draws or not cuts
]


class Passes:
    """One model with its cache and its buffers. A draft model shares the target's slots."""

    def __init__(
        self,
        decoder: Decoder,
        mode: Eager,
        cache: PagedCache,
        slots: Slots,
        adjustments: Callable[[], Adjustments],
    ) -> None:
        self.decoder, self.mode, self.cache = decoder, mode, cache
        self.slots, self.adjustments = slots, adjustments
        self.buffers = Buffers(decoder, mode.adopt, len(cache.tables), cache.layout.limits)
        self._forward = mode.compile(_forward)
        self._samplers: dict[SamplingFlags, Function] = {}

    def forward(self, size: int, bucket: int) -> Tensor:
        """Runs the first `size` tokens in the buffers, and returns the residual stream."""
        inputs, cache = self.buffers.inputs(size, bucket), self.cache
        tables, layers = cache.tables, cache.table_of_layer
        return self._forward(
            self.decoder, inputs, self.slots, cache.states, tables, layers, cache.history
        )

    def sample(self, hidden: Tensor, flags: SamplingFlags) -> Tensor:
        """Samples a token for each row, advances its slot, and returns this rank's logits."""
        if flags not in self._samplers:
            self._samplers[flags] = self.mode.compile(_sample)
        self.mode.vary(hidden, 0)
        rows = self.buffers.sampled_rows(len(hidden))
        adjustments = self.adjustments() if flags.adjusts else None
        return self._samplers[flags](self.decoder, hidden, rows, self.slots, adjustments, flags)


def _forward(
    decoder: Decoder,
    inputs: StepInputs,
    slots: Slots,
    states: list[State],
    tables: list[Tensor],
    table_of_layer: tuple[int, ...],
    history: Tensor | None,
) -> Tensor:
    tokens, batches, rope_rows = inputs.tokens, [], None
    # Each `locate` takes the tokens from the one before, and the embedding from the last. That
    # keeps a compiler from moving one behind the embedding, where dependent launches begin.
    for table, first_pages in zip(tables, inputs.first_pages, strict=True):
        tokens, positions, rows = decoder.ops.locate(
            tokens,
            inputs.positions,
            inputs.slots,
            slots.last_tokens,
            slots.last_positions,
            table,
            first_pages,
        )
        if (switch := decoder.spec.rope_switch) and rope_rows is None:
            tokens, rope_rows = long_rope_rows(
                tokens, positions, inputs.slots, slots.last_positions, switch
            )
        batches.append(
            Batch(
                tokens=tokens,
                positions=positions,
                slots=inputs.slots,
                rows=rows,
                layout=inputs.layout,
                page_table=table,
                arrivals=inputs.arrivals,
                first_pages=first_pages,
                long_rope_rows=rope_rows,
            )
        )
    if history is not None:
        history[batches[0].rows] = tokens
    return decoder(tokens, [batches[table] for table in table_of_layer], states)


def _sample(
    decoder: Decoder,
    hidden: Tensor,
    rows: SampledRows,
    slots: Slots,
    adjustments: Adjustments | None,
    flags: SamplingFlags,
) -> Tensor:
    """The ranks exchange their best candidates and take the best of those, so they always agree.

    Only top-k, top-p and min-p need the logits of the whole vocabulary.
    """
    ops, first, settings = decoder.ops, decoder.first_token, slots.settings
    scores = logits = decoder.logits(hidden)
    if adjustments is not None:
        scores = ops.adjust(
            logits,
            first,
            rows.slots,
            settings,
            adjustments.counts,
            adjustments.bias,
            adjustments.allowed,
            adjustments.ends,
            slots.last_positions,
        )
    floor = ops.threshold(decoder.gather(scores), rows.slots, settings) if flags.cuts else None
    keys = slots.noise_keys if flags.draws else None
    best = ops.best_token(scores, first, floor, rows.slots, settings, keys, slots.last_positions)
    candidates = decoder.group.stack(best)
    ops.advance(candidates, rows.slots, slots.last_tokens, slots.last_positions, rows.tokens)
    if adjustments is not None:
        column, held = column_of(rows.tokens, first, logits.shape[1])
        adjustments.counts[rows.slots, column] += 2 * held.int()
    if flags.logprobs:
        reported = logits
        if flags.draws or flags.adjusts:
            temperatures = settings[rows.slots, LOGPROB_TEMPERATURE]
            reported = processed_logits(logits, scores, floor, temperatures)
        rows.logprobs.copy_(logprobs(decoder, reported, rows.tokens))
    return logits
