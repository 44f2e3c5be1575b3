"""The ops of `drafting.ops` in plain PyTorch."""

import torch
from torch import Tensor

from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.kernels.drafting.ops import MATCHED_TOKENS


def look_up(
    sequence_slots: Tensor,
    last_tokens: Tensor,
    last_positions: Tensor,
    page_table: Tensor,
    history: Tensor,
    drafts: int,
) -> None:
    for slot in sequence_slots[sequence_slots > 0].tolist():
        last = int(last_positions[slot])
        rows = _rows(
            page_table, slot, torch.arange(last + 1 + drafts, device=sequence_slots.device)
        )
        text = torch.cat([history[rows[:last]], last_tokens[slot, None]])
        # For each earlier token, whether the text up to it still ends as the whole does.
        matches = torch.ones(last, dtype=torch.bool, device=sequence_slots.device)
        source = last - 1
        for back in range(min(MATCHED_TOKENS, last)):
            matches[:back] = False
            matches[back:] &= text[: last - back] == text[last - back]
            if not matches.any():
                break
            source = int(matches.nonzero()[-1])
        history[rows[last + 1 :]] = text[source + 1 :].repeat(drafts)[:drafts]


def lay_out(
    sequence_slots: Tensor,
    newest: Tensor | None,
    offset: int,
    count: int,
    page_table: Tensor,
    history: Tensor,
    state: tuple[Tensor, Tensor, Tensor, Tensor],
    spare: int,
    batch: tuple[Tensor, Tensor, Tensor, Tensor],
) -> None:
    last_tokens, last_positions, noise_keys, settings = state
    real = sequence_slots[sequence_slots > 0]
    after = torch.arange(offset, offset + count, device=sequence_slots.device).repeat(len(real))
    slots = real.repeat_interleave(count)
    positions = last_positions[slots] + after
    rows = _rows(page_table, slots, positions)
    if newest is not None:
        history[rows[count - 1 :: count]] = newest[: len(real)]
    tokens = torch.where(after == 0, last_tokens[slots], history[rows]).clamp(min=0)
    *columns, layout = batch
    for column, values in zip(columns, (tokens, positions, slots), strict=True):
        column.zero_()[: len(values)] = values
    layout[0], layout[1] = len(slots), 0
    _, positions, slots = columns
    own = slice(spare, spare + len(slots))
    last_positions[own] = positions
    noise_keys[own], settings[own] = noise_keys[slots], settings[slots]


def accept(
    sequence_slots: Tensor,
    width: int,
    tokens: Tensor,
    chosen: Tensor,
    last_tokens: Tensor,
    last_positions: Tensor,
    dropped: int,
) -> None:
    real = sequence_slots[sequence_slots > 0]
    tokens, chosen = (each[: len(real) * width].view(-1, width) for each in (tokens, chosen))
    right = (tokens[:, 1:] == chosen[:, :-1]).cumprod(1).sum(1, keepdim=True)
    last_tokens[real] = chosen.gather(1, right)[:, 0]
    last_positions[real] += right[:, 0].int() + 1
    chosen.masked_fill_(torch.arange(width, device=sequence_slots.device) > right, dropped)


def _rows(page_table: Tensor, slots: Tensor | int, positions: Tensor) -> Tensor:
    return page_table[slots, positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
