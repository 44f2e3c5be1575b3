"""The top-k, top-p and min-p cut without a sort.

Logits are counted by their float16 value: 65,536 bins, filled by integer atomics and so the same
on every run. A bin's probability follows from its count and its value, and the cut is found by
scanning the sums of 64 pages of bins, then one page. Logits that share a bin are tied.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.sampling.settings import MIN_P, TEMPERATURE, TOP_K, TOP_P, setting

_PAGES = tl.constexpr(64)
_PAGE = tl.constexpr(1024)
_BLOCK = tl.constexpr(1024)
_LARGEST = tl.constexpr(65504.0)


def _output(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape[0])


@custom_op(_output)
def threshold(logits: Tensor, slots: Tensor, settings: Tensor) -> Tensor:
    batch, vocabulary = logits.shape
    out, options = _output(logits), launch_options(logits.device)
    bins = logits.new_zeros((batch, _PAGES.value, _PAGE.value), dtype=torch.int32)
    pages = logits.new_empty((batch, 3, _PAGES.value))
    blocks = triton.cdiv(vocabulary, _BLOCK.value)
    _count[(batch, blocks)](logits.contiguous(), bins, slots, settings, vocabulary, **options)
    _sum_pages[(batch, _PAGES.value)](bins, pages, slots, settings, **options)
    _cut[(batch,)](bins, pages, slots, settings, out, **options)
    return out


@triton.jit
def _value(index: tl.tensor) -> tl.tensor:
    """The logit of a bin. Bins descend: the positive float16 values, then the negative."""
    bits = tl.where(index < 0x8000, 0x7FFF - index, index)
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _count(
    logits: tl.tensor,
    bins: tl.tensor,
    slots: tl.tensor,
    settings: tl.tensor,
    vocabulary: int,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    await_inputs(PDL)
    row, token = tl.program_id(0), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    if setting(settings, tl.load(slots + row), TOP_K) == 0:
        return
    logit = tl.load(logits + row * vocabulary + token, mask=token < vocabulary, other=-float("inf"))
    finite = tl.minimum(tl.maximum(logit, -_LARGEST), _LARGEST)
    half = finite.to(tl.float16)
    bits = half.to(tl.uint16, bitcast=True).to(tl.int32)
    # Rounded down, so that a bin's value is a floor which all its logits reach.
    index = tl.where(bits < 0x8000, 0x7FFF - bits, bits) + (half.to(tl.float32) > finite).to(
        tl.int32
    )
    tl.atomic_add(bins + row * _PAGES * _PAGE + index, 1, mask=logit > -float("inf"), sem="relaxed")


@triton.jit
def _page(bins: tl.tensor, page: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The counts of a page's bins, and their logits: minus infinity for an empty bin."""
    index = page * _PAGE + tl.arange(0, _PAGE)
    counts = tl.load(bins + tl.program_id(0) * _PAGES * _PAGE + index).to(tl.float32)
    return counts, tl.where(counts > 0, _value(index), -float("inf"))


@triton.jit
def _sum_pages(
    bins: tl.tensor, pages: tl.tensor, slots: tl.tensor, settings: tl.tensor, PDL: tl.constexpr
) -> None:
    release_next(PDL)
    await_inputs(PDL)
    slot = tl.load(slots + tl.program_id(0))
    if setting(settings, slot, TOP_K) == 0:
        return
    temperature = setting(settings, slot, TEMPERATURE)
    counts, logits = _page(bins, tl.program_id(1))
    peak = tl.maximum(tl.max(logits), -_LARGEST)
    out = pages + tl.program_id(0) * 3 * _PAGES + tl.program_id(1)
    tl.store(out, tl.sum(counts))
    tl.store(out + _PAGES, peak)
    tl.store(out + 2 * _PAGES, tl.sum(counts * tl.exp((logits - peak) / temperature)))


@triton.jit
def _last_below(amounts: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The last nonzero amount with less than `limit` before it, and the sum of those before."""
    index = tl.arange(0, amounts.shape[0])
    present = amounts > 0
    below = present & (tl.cumsum(amounts) - amounts < limit)
    last = tl.maximum(tl.max(tl.where(below, index, 0)), tl.argmax(present.to(tl.int32), 0))
    return last, tl.sum(tl.where(index < last, amounts, 0.0))


@triton.jit
def _cut(
    bins: tl.tensor,
    pages: tl.tensor,
    slots: tl.tensor,
    settings: tl.tensor,
    out: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    await_inputs(PDL)
    slot = tl.load(slots + tl.program_id(0))
    temperature, top_k = setting(settings, slot, TEMPERATURE), setting(settings, slot, TOP_K)
    top_p, min_p = setting(settings, slot, TOP_P), setting(settings, slot, MIN_P)
    if top_k == 0:
        tl.store(out + tl.program_id(0), -float("inf"))
        return
    index = tl.arange(0, _PAGES)
    sums = pages + tl.program_id(0) * 3 * _PAGES + index
    peaks = tl.load(sums + _PAGES)
    peak = tl.max(peaks)
    page_mass = tl.load(sums + 2 * _PAGES) * tl.exp((peaks - peak) / temperature)

    page, before = _last_below(tl.load(sums), top_k)
    counts, logits = _page(bins, page)
    last, _ = _last_below(counts, top_k - before)
    floor = _value(page * _PAGE + last)
    if top_p < 1:
        mass = tl.where(logits >= floor, counts * tl.exp((logits - peak) / temperature), 0.0)
        page_mass = tl.where(index < page, page_mass, tl.where(index == page, tl.sum(mass), 0.0))
        limit = top_p * tl.sum(page_mass)
        page, before = _last_below(page_mass, limit)
        counts, logits = _page(bins, page)
        last, _ = _last_below(counts * tl.exp((logits - peak) / temperature), limit - before)
        floor = tl.maximum(floor, _value(page * _PAGE + last))
    if min_p > 0:
        floor = tl.maximum(floor, peak + temperature * tl.log(min_p))
    tl.store(out + tl.program_id(0), floor)
