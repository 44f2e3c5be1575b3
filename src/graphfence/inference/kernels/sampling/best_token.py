"""The winner among a rank's logits: the largest, or with noise a Gumbel draw."""

import triton
import triton.language as tl
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.dependent_launch import await_inputs, launch_options, release_next
from graphfence.inference.kernels.sampling import noise
from graphfence.inference.kernels.sampling.settings import TEMPERATURE, setting

_BLOCK = tl.constexpr(1024)
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, noise.MULTIPLIERS)


def _output(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty((logits.shape[0], 2))


@custom_op(_output)
def best_token(
    logits: Tensor,
    first: int,
    floor: Tensor | None,
    slots: Tensor,
    settings: Tensor,
    noise_keys: Tensor | None,
    last_positions: Tensor,
) -> Tensor:
    batch, vocabulary = logits.shape
    blocks, options = triton.cdiv(vocabulary, _BLOCK.value), launch_options(logits.device)
    winners, out = logits.new_empty((batch, blocks, 2)), _output(logits)
    _best_of_block[(batch, blocks)](
        *(logits.contiguous(), floor, slots, settings, noise_keys, last_positions),
        *(winners, first, vocabulary),
        **options,
    )
    _best_of_row[(batch,)](winners, out, blocks, triton.next_power_of_2(blocks), **options)
    return out


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    """`noise.mix`, on uint32."""
    word = (word ^ (word >> 16)) * _FIRST_MULTIPLIER
    word = (word ^ (word >> 15)) * _SECOND_MULTIPLIER
    return word ^ (word >> 15)


@triton.jit
def winner(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The best score, and the lowest token that has it. NaN counts as infinity, so it shows."""
    scores = tl.where(scores == scores, scores, float("inf"))
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, float("inf")))


@triton.jit
def best_of(pairs: tl.tensor, inside: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    scores = tl.load(pairs, mask=inside, other=-float("inf"))
    return winner(scores, tl.load(pairs + 1, mask=inside, other=float("inf")))


@triton.jit(do_not_specialize=["first"])
def _best_of_block(
    logits: tl.tensor,
    floor: tl.tensor,
    slots: tl.tensor,
    settings: tl.tensor,
    noise_keys: tl.tensor,
    last_positions: tl.tensor,
    winners: tl.tensor,
    first: int,
    vocabulary: int,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    await_inputs(PDL)
    row, index = tl.program_id(0), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    logit = tl.load(logits + row * vocabulary + index, mask=index < vocabulary, other=-float("inf"))
    token, scores = first + index, logit
    if noise_keys is not None:
        slot = tl.load(slots + row)
        key = _mix((tl.load(noise_keys + slot) + tl.load(last_positions + slot)).to(tl.uint32))
        uniform = ((_mix(key ^ _mix(token.to(tl.uint32))) >> 9).to(tl.float32) + 0.5) / (1 << 23)
        scores = logit - setting(settings, slot, TEMPERATURE) * tl.log(-tl.log(uniform))
    if floor is not None:
        scores = tl.where(logit < tl.load(floor + row), -float("inf"), scores)
    score, best = winner(scores, token.to(tl.float32))
    out = winners + (row * tl.num_programs(1) + tl.program_id(1)) * 2
    tl.store(out, score)
    tl.store(out + 1, best)


@triton.jit
def _best_of_row(
    winners: tl.tensor, out: tl.tensor, blocks: int, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    release_next(PDL)
    await_inputs(PDL)
    row, block = tl.program_id(0), tl.arange(0, BLOCK)
    score, token = best_of(winners + (row * blocks + block) * 2, block < blocks)
    tl.store(out + row * 2, score)
    tl.store(out + row * 2 + 1, token)
