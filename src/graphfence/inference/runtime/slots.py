"""Each running sequence's state on the device, by slot, so that a decode uploads nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from graphfence.inference.kernels.sampling import noise, ops
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.transfers import staged, upload
from graphfence.inference.scheduling.plan import Admission


@dataclass(frozen=True, slots=True)
class Slots:
    # The sequence's last token, which is the next decode's input, and its position.
    last_tokens: Tensor
    last_positions: Tensor
    noise_keys: Tensor
    settings: Tensor


@dataclass(frozen=True, slots=True)
class Adjustments:
    """Tables for penalties, logit bias, grammar masks and end tokens: see `SamplingOps.adjust`."""

    counts: Tensor
    bias: Tensor
    allowed: Tensor
    ends: Tensor


def new_slots(device: torch.device, count: int, adopt: Callable[[Tensor], None]) -> Slots:
    tensors = (
        torch.zeros(count, dtype=torch.int32, device=device),
        torch.zeros(count, dtype=torch.int32, device=device),
        torch.zeros(count, dtype=torch.int64, device=device),
        torch.zeros((count, ops.SETTINGS), dtype=torch.float32, device=device),
    )
    for tensor in tensors:
        adopt(tensor)
    return Slots(*tensors)


def new_adjustments(decoder: Decoder, count: int, adopt: Callable[[Tensor], None]) -> Adjustments:
    device, shape = decoder.device, (count, len(decoder.shard.vocabulary))
    words = -(-decoder.spec.vocabulary // 32)
    tensors = (
        torch.empty(shape, dtype=torch.int32, device=device),
        torch.empty(shape, dtype=torch.float32, device=device),
        torch.empty((shape[0], words), dtype=torch.int32, device=device),
        torch.empty((shape[0], words), dtype=torch.int32, device=device),
    )
    for tensor in tensors:
        adopt(tensor)
    return Adjustments(*tensors)


def column_of(tokens: Tensor, first: int, width: int) -> tuple[Tensor, Tensor]:
    """Each token's column in this rank's logits, or 0, and whether this rank holds the token."""
    column = tokens.long() - first
    held = (column >= 0) & (column < width)
    return column * held, held


def admit(slots: Slots, admissions: Sequence[Admission], vocabulary: int) -> None:
    device = slots.settings.device
    numbers = [
        (each.slot, each.last_position, noise.key_of(each.sampling.seed, each.sampling.index))
        for each in admissions
    ]
    which, positions, keys = upload(numbers, np.int64, device).T
    slots.last_positions[which] = positions.int()
    slots.noise_keys[which] = keys
    settings = [_settings(each, vocabulary) for each in admissions]
    slots.settings[which] = upload(settings, np.float32, device)


def rewind(slots: Slots, last_tokens: Sequence[tuple[int, int]]) -> None:
    which, tokens = upload(last_tokens, np.int32, slots.last_tokens.device).T
    slots.last_tokens[which] = tokens


def _settings(admission: Admission, vocabulary: int) -> list[float]:
    sampling, row = admission.sampling, [0.0] * ops.SETTINGS
    row[ops.TEMPERATURE] = sampling.temperature if sampling.draws else 0
    row[ops.TOP_K] = min(sampling.top_k or vocabulary, vocabulary) if sampling.cuts else 0
    row[ops.TOP_P], row[ops.MIN_P] = sampling.top_p, sampling.min_p
    row[ops.ADJUSTS], row[ops.REPETITION] = admission.adjusts, sampling.repetition_penalty
    row[ops.PRESENCE], row[ops.FREQUENCY] = sampling.presence_penalty, sampling.frequency_penalty
    row[ops.ENDS_FROM] = admission.ends_from
    if sampling.processed_logprobs:
        row[ops.LOGPROB_TEMPERATURE] = sampling.temperature if sampling.draws else 1
    return row


def start_adjusting(adjustments: Adjustments, admission: Admission, held: range) -> None:
    """Fills a new sequence's rows of the tables. `held` is this rank's part of the vocabulary."""
    counts = dict.fromkeys(admission.prompt, 1)
    for token in admission.new_tokens:
        counts[token] = counts.get(token, 0) + 2
    bias = dict(admission.sampling.logit_bias)
    for table, entries, dtype in (
        (adjustments.counts, counts, np.int32),
        (adjustments.bias, bias, np.float32),
    ):
        row = table[admission.slot].zero_()
        if tokens := [token for token in entries if token in held]:
            columns = upload([token - held.start for token in tokens], np.int64, row.device)
            row[columns] = upload([entries[token] for token in tokens], dtype, row.device)
    adjustments.allowed[admission.slot].fill_(-1)
    if admission.ends_from:
        row = adjustments.ends[admission.slot]
        is_end = np.zeros(32 * len(row), bool)
        is_end[list(admission.end_tokens)] = True
        row.copy_(upload(np.packbits(is_end, bitorder="little").view("<i4"), np.int32, row.device))


def allow(adjustments: Adjustments, masks: Sequence[tuple[int, bytes]]) -> None:
    device = adjustments.allowed.device
    which = upload([slot for slot, _ in masks], np.int64, device)
    words = np.frombuffer(bytearray().join(mask for _, mask in masks), "<i4")
    rows = staged(words.reshape(len(masks), -1), device)
    adjustments.allowed[which] = rows.to(device, non_blocking=True)


def adjust_drafts(
    adjustments: Adjustments, slots: Tensor, drafts: Tensor, held: range, first_spare: int
) -> None:
    """Gives each row's spare slot the tables of its sequence, as if its `drafts` were accepted.

    `drafts` is [rows, any], padded with negative numbers. The grammar's mask after a draft is not
    known, so such a row allows every token.
    """
    counts, bias, allowed, ends = (
        table.narrow(0, first_spare, len(slots))
        for table in (adjustments.counts, adjustments.bias, adjustments.allowed, adjustments.ends)
    )
    column, is_held = column_of(drafts, held.start, len(held))
    counts.copy_(adjustments.counts[slots]).scatter_add_(1, column, 2 * is_held.int())
    bias.copy_(adjustments.bias[slots])
    ends.copy_(adjustments.ends[slots])
    unknown = (drafts >= 0).any(1, keepdim=True)
    allowed.copy_(adjustments.allowed[slots].masked_fill(unknown, -1))


def count_accepted(adjustments: Adjustments, slots: Tensor, chosen: Tensor, held: range) -> None:
    """Counts a step's accepted tokens for the penalties. The rejected ones are negative."""
    column, is_held = column_of(chosen, held.start, len(held))
    places = slots.long() * len(held) + column
    adjustments.counts.view(-1).scatter_add_(0, places, 2 * is_held.int())
