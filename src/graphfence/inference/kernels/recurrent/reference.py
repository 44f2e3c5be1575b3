"""The gated delta net in plain PyTorch, one sequence and one token at a time.

With `exact`, a token's bits depend on nothing but its own sequence and head. The arithmetic is then
in float64, sums go from left to right, and whatever is kept between two steps is rounded to float32
after every token.
"""

from collections.abc import Callable, Iterator
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.compat.custom_op import custom_op
from graphfence.inference.kernels.linear.exact_sums import in_order
from graphfence.inference.kernels.recurrent.arguments import (
    LENGTH_EPS,
    DeltaNetState,
    DeltaNetWeights,
)

RowSums = Callable[[Tensor], Tensor]


def _output(projected: Tensor, gates: Tensor, memory: Tensor, *_: object) -> Tensor:
    return memory.new_empty((projected.shape[0], memory.shape[1] * memory.shape[3]))


# Opaque to the compiler, because its shapes follow the values in the batch.
@custom_op(_output, mutates=["memory", "lengths", "inputs"])
def delta_rule_in_turn(
    projected: Tensor,
    gates: Tensor,
    memory: Tensor,
    lengths: Tensor,
    inputs: Tensor,
    table: Tensor,
    weights: list[Tensor],
    slots: Tensor,
    positions: Tensor,
    layout: Tensor,
    group: int,
    skipped: int,
    eps: float,
    exact: bool,
) -> Tensor:
    """float32 [tokens, heads * value size]. See `RecurrentOps.delta_net`."""
    _, heads, key_size, value_size = memory.shape
    dtype, sums = (torch.float64, in_order) if exact else (torch.float32, _row_sums)
    state = DeltaNetState(memory, lengths, inputs, table)
    own = DeltaNetWeights(*(each.to(dtype) for each in weights))
    key_heads = (torch.arange(heads, device=memory.device) + skipped) // group

    def by_head(channels: Tensor) -> Tensor:
        """[any, channels] as [any, heads, query and key and value]."""
        pairs, values = channels.tensor_split([-heads * value_size], dim=1)
        pairs = pairs.unflatten(1, (2, -1, key_size))[:, :, key_heads]
        return torch.cat([*pairs.unbind(1), values.unflatten(1, (heads, value_size))], dim=2)

    channels, output_gates = projected.to(dtype).tensor_split([-heads * value_size], dim=1)
    rows, logits = by_head(channels), gates.to(dtype).unflatten(1, (2, heads))
    own = own._replace(convolution=by_head(own.convolution[:, 0].T))
    mixed = rows.new_zeros((len(rows), heads, value_size))
    for slot, span, is_chunk in _sequences(slots, layout):
        first = int(positions[span.start])
        mixed[span] = _advance(state, own, slot, rows[span], logits[span], first, is_chunk, sums)
    normed = mixed / (sums(mixed * mixed) / value_size + eps).sqrt() * own.head_norm
    return (normed.flatten(1) * _silu(output_gates)).float()


def _sequences(slots: Tensor, layout: Tensor) -> Iterator[tuple[int, slice, bool]]:
    """Each sequence's slot, its rows of the batch, and whether they are a chunk of a prompt."""
    decodes, start = int(layout[0]), 0
    for slot, same in groupby(slots.tolist()):
        stop = start + len(list(same))
        if slot:
            yield slot, slice(start, stop), start >= decodes
        start = stop


def _advance(
    state: DeltaNetState,
    weights: DeltaNetWeights,
    slot: int,
    rows: Tensor,
    logits: Tensor,
    first: int,
    is_chunk: bool,
    sums: RowSums,
) -> Tensor:
    """Runs one sequence's `rows` of inputs from position `first`, and returns their outputs."""
    (entry, source), *snapshots = state.table[slot].tolist()
    source, snapshot_at = source if is_chunk else entry, dict(snapshots)
    taps, ring, stop = len(weights.convolution), state.inputs.shape[2], first + len(rows)
    start = int(state.lengths[source, 0]) if first else 0
    if not entry or not 0 <= first - start <= (0 if is_chunk else ring - taps + 1):
        return rows.new_full((), torch.nan)

    # The inputs of every position from `oldest` on, with zeros before the sequence's start.
    oldest, key_size, width = first - taps + 1, state.memory.shape[2], rows.shape[2]
    recorded = state.inputs[source][:, torch.arange(max(oldest, 0), first) % ring, :width]
    inputs = torch.cat([recorded.transpose(0, 1).to(rows.dtype), rows])
    inputs = F.pad(inputs, (0, 0, 0, 0, max(-oldest, 0), 0))

    def save(target: int, memory: Tensor, length: int) -> None:
        state.memory[target], state.lengths[target] = memory.mT, length
        kept = torch.arange(max(length - taps + 1, 0), length)
        state.inputs[target][:, kept % ring, :width] = inputs[kept - oldest].transpose(0, 1).float()

    def updated(memory: Tensor, change: Tensor) -> Tensor:
        """`change` is [heads, a token's key and update and decay], as the ring holds them."""
        key, update, decay = change.to(rows.dtype).tensor_split([key_size, -1], dim=1)
        return (memory * decay[..., None] + update[..., None] * key[:, None]).float()

    # It is transposed to [heads, value size, key size], so that every sum is along a row.
    memory = state.memory[source].mT.clone(memory_format=torch.contiguous_format)
    memory, outputs = memory if first else memory.zero_(), []
    for position in range(start, first):
        memory = updated(memory, state.inputs[entry, :, position % ring, width:])
    if not is_chunk:
        save(entry, memory, first)
    tokens = zip(*_prepared(inputs, logits, weights, key_size, sums), strict=True)
    for position, (query, key, value, strength, decay) in enumerate(tokens, first):
        update = strength * (value - decay * sums(memory * key[:, None])[..., 0])
        change = torch.cat([key, update, decay], dim=1).float()
        memory = updated(memory, change)
        outputs.append(sums(memory * query[:, None])[..., 0])
        if not is_chunk:
            recent = torch.cat([rows[position - first].float(), change], dim=1)
            state.inputs[entry, :, position % ring] = recent
        if target := snapshot_at.get(position + 1):
            save(target, memory, position + 1)
    if is_chunk:
        save(entry, memory, stop)
    return torch.stack(outputs)


def _prepared(
    inputs: Tensor, logits: Tensor, weights: DeltaNetWeights, key_size: int, sums: RowSums
) -> tuple[Tensor, ...]:
    """Queries, keys, values, strengths and decays, each as [tokens, heads, its size].

    The first rows of the `inputs` only feed the convolution of the later ones.
    """
    count = len(logits)
    convolved = inputs[:count] * weights.convolution[0]
    for tap in range(1, len(weights.convolution)):
        convolved = convolved + inputs[tap : tap + count] * weights.convolution[tap]
    queries, keys, values = _silu(convolved).tensor_split([key_size, 2 * key_size], dim=2)
    queries, keys = (each / (sums(each * each) + LENGTH_EPS).sqrt() for each in (queries, keys))
    strengths, steps = 1 / (1 + (-logits[:, 0]).exp()), logits[:, 1] + weights.step_bias
    softplus = steps.clamp(min=0) + (-steps.abs()).exp().log1p()
    decays = (-weights.log_rates.exp() * softplus).exp()
    return queries * key_size**-0.5, keys, values, strengths[..., None], decays[..., None]


def _row_sums(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _silu(x: Tensor) -> Tensor:
    """`F.silu` computes the end of a row in another way than the rest, and `exp` does not."""
    return x / (1 + (-x).exp())
