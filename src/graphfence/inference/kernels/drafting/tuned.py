"""The ops of `drafting.ops`. They are ordinary launches, and no compiler sees them."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.inference.kernels.attention.pages import cache_row
from graphfence.inference.kernels.batch import SMALL_BATCH
from graphfence.inference.kernels.dependent_launch import FUSED
from graphfence.inference.kernels.drafting.ops import MATCHED_TOKENS
from graphfence.inference.kernels.sampling.ops import SETTINGS

_MATCHED, _SETTINGS, _ROWS = map(tl.constexpr, (MATCHED_TOKENS, SETTINGS, SMALL_BATCH))
# It covers a sequence's rows of one step.
_WIDTH = tl.constexpr(16)
_SEARCHED = tl.constexpr(2048)
# A match's length counts for more than any position.
_PLACES = tl.constexpr(1 << 27)


def look_up(
    sequence_slots: Tensor,
    last_tokens: Tensor,
    last_positions: Tensor,
    page_table: Tensor,
    history: Tensor,
    drafts: int,
) -> None:
    _look_up[(len(sequence_slots),)](
        *(
            sequence_slots,
            last_tokens,
            last_positions,
            page_table,
            history,
            page_table.stride(0),
            drafts,
        ),
        num_warps=16,
        **FUSED,
    )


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
    _lay_out[(1,)](
        *(sequence_slots, newest, page_table, history, *state, *batch),
        *(len(sequence_slots), 0 if newest is None else newest.stride(0), page_table.stride(0)),
        *(offset, count, spare, len(batch[0])),
        num_warps=2,
        **FUSED,
    )


def accept(
    sequence_slots: Tensor,
    width: int,
    tokens: Tensor,
    chosen: Tensor,
    last_tokens: Tensor,
    last_positions: Tensor,
    dropped: int,
) -> None:
    _accept[(len(sequence_slots),)](
        sequence_slots,
        tokens,
        chosen,
        last_tokens,
        last_positions,
        width,
        dropped,
        num_warps=1,
        **FUSED,
    )


@triton.jit
def _token_at(
    history: tl.tensor, pages: tl.tensor, position: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    return tl.load(history + cache_row(pages, position, wanted), mask=wanted, other=-1)


@triton.jit(do_not_specialize=["stride", "drafts"])
def _look_up(
    sequence_slots: tl.tensor,
    last_tokens: tl.tensor,
    last_positions: tl.tensor,
    page_table: tl.tensor,
    history: tl.tensor,
    stride: int,
    drafts: int,
) -> None:
    slot = tl.load(sequence_slots + tl.program_id(0))
    if slot == 0:
        return
    pages = page_table + slot * stride
    token, last = tl.load(last_tokens + slot), tl.load(last_positions + slot)
    best = last - 1
    for start in range(0, last, _SEARCHED):
        at = start + tl.arange(0, _SEARCHED)
        matches = (at < last) & (_token_at(history, pages, at, at < last) == token)
        length = matches.to(tl.int32)
        # These loads do not depend on one another's results, so they overlap.
        candidates = matches
        for back in tl.static_range(1, _MATCHED):
            wanted = candidates & (at >= back)
            own = _token_at(history, pages, last - back, last >= back)
            matches &= wanted & (_token_at(history, pages, at - back, wanted) == own)
            length += matches.to(tl.int32)
        best = tl.maximum(best, tl.max(tl.where(at < last, length * _PLACES + at, 0)))
    source = best % _PLACES
    ahead = tl.arange(0, _WIDTH)
    at, inside = source + 1 + ahead % (last - source), ahead < drafts
    found = tl.where(at == last, token, _token_at(history, pages, at, inside & (at < last)))
    tl.store(history + cache_row(pages, last + 1 + ahead, inside), found, mask=inside)


@triton.jit(
    do_not_specialize=["sequences", "apart", "stride", "offset", "count", "spare", "size"],
    do_not_specialize_on_alignment=["newest"],
)
def _lay_out(
    sequence_slots: tl.tensor,
    newest: tl.tensor,
    page_table: tl.tensor,
    history: tl.tensor,
    last_tokens: tl.tensor,
    last_positions: tl.tensor,
    noise_keys: tl.tensor,
    settings: tl.tensor,
    tokens: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    layout: tl.tensor,
    sequences: int,
    apart: int,
    stride: int,
    offset: int,
    count: int,
    spare: int,
    size: int,
) -> None:
    row = tl.arange(0, _ROWS)
    sequence, after = row // count, offset + row % count
    slot = tl.load(sequence_slots + sequence, mask=sequence < sequences, other=0)
    real, inside = slot > 0, row < size
    position = tl.where(real, tl.load(last_positions + slot) + after, 0)
    place = history + cache_row(page_table + slot * stride, position, real)
    token = tl.load(place, mask=real, other=0)
    if newest is not None:
        is_newest = real & (row % count == count - 1)
        token = tl.where(
            is_newest, tl.load(newest + sequence * apart, mask=is_newest, other=0), token
        )
        tl.store(place, token, mask=is_newest)
    token = tl.where(real & (after == 0), tl.load(last_tokens + slot), token)
    tl.store(tokens + row, tl.maximum(token, 0), mask=inside)
    tl.store(positions + row, position, mask=inside)
    tl.store(slots + row, slot, mask=inside)
    tl.store(layout, tl.sum(real.to(tl.int32)))
    tl.store(layout + 1, 0)
    tl.store(last_positions + spare + row, position, mask=inside)
    tl.store(noise_keys + spare + row, tl.load(noise_keys + slot), mask=inside)
    column = tl.arange(0, _SETTINGS)[None, :]
    own = tl.load(settings + slot[:, None] * _SETTINGS + column)
    tl.store(settings + (spare + row[:, None]) * _SETTINGS + column, own, mask=inside[:, None])


@triton.jit(do_not_specialize=["width", "dropped"])
def _accept(
    sequence_slots: tl.tensor,
    tokens: tl.tensor,
    chosen: tl.tensor,
    last_tokens: tl.tensor,
    last_positions: tl.tensor,
    width: int,
    dropped: int,
) -> None:
    slot = tl.load(sequence_slots + tl.program_id(0))
    if slot == 0:
        return
    index = tl.arange(0, _WIDTH)
    rows = tl.program_id(0) * width + index
    choice = tl.load(chosen + rows, mask=index < width, other=0)
    followed = index + 1 < width
    is_right = followed & (tl.load(tokens + rows + 1, mask=followed, other=0) == choice)
    right = tl.min(tl.where(is_right, _WIDTH, index))
    tl.store(last_tokens + slot, tl.sum(tl.where(index == right, choice, 0)))
    tl.store(last_positions + slot, tl.load(last_positions + slot) + right + 1)
    tl.store(chosen + rows, dropped, mask=(index > right) & (index < width))
