"""The gated delta net in plain PyTorch, one sequence and one token at a time.

With `exact`, a token's bits depend on nothing but its own sequence and head. The arithmetic is then
in float64, sums go from left to right, and the memory is rounded to float32 after every token, as
it is between two steps.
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
    rows = torch.cat([by_head(channels), gates.to(dtype).unflatten(1, (2, heads)).mT], dim=2)
    own = own._replace(convolution=by_head(own.convolution[:, 0].T))
    mixed = rows.new_zeros((len(rows), heads, value_size))
    for slot, span, is_chunk in _sequences(slots, layout):
        first = int(positions[span.start])
        mixed[span] = _advance(state, own, slot, rows[span], first, is_chunk, sums)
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
    oldest = start - taps + 1
    recorded = state.inputs[source][:, torch.arange(max(oldest, 0), first) % ring].transpose(0, 1)
    inputs = F.pad(torch.cat([recorded.to(rows.dtype), rows]), (0, 0, 0, 0, max(-oldest, 0), 0))

    def save(target: int, memory: Tensor, length: int, inputs_until: int) -> None:
        state.memory[target], state.lengths[target] = memory.mT, length
        kept = torch.arange(max(length - taps + 1, 0), inputs_until)
        state.inputs[target][:, kept % ring] = inputs[kept - oldest].transpose(0, 1).float()

    # It is transposed to [heads, value size, key size], so that every sum is along a row.
    memory = state.memory[source].mT.clone(memory_format=torch.contiguous_format)
    memory, outputs = memory if first else memory.zero_(), []
    tokens = zip(*_prepared(inputs, weights, memory.shape[2], sums), strict=True)
    for position, (query, key, value, strength, decay) in enumerate(tokens, start):
        if position == first and not is_chunk:
            save(entry, memory, first, inputs_until=stop)
        memory = memory * decay
        memory = (memory + strength * (value - sums(memory * key)) * key).float()
        if position >= first:
            outputs.append(sums(memory * query)[..., 0])
            if target := snapshot_at.get(position + 1):
                save(target, memory, position + 1, inputs_until=position + 1)
    if is_chunk:
        save(entry, memory, stop, inputs_until=stop)
    return torch.stack(outputs)


def _prepared(
    inputs: Tensor, weights: DeltaNetWeights, key_size: int, sums: RowSums
) -> tuple[Tensor, ...]:
    """Queries, keys, values, strengths and decays, shaped to broadcast against the memory.

    The first rows of the `inputs` only feed the convolution of the later ones.
    """
    taps = len(weights.convolution)
    count = len(inputs) - taps + 1
    convolved = inputs[:count, :, :-2] * weights.convolution[0]
    for tap in range(1, taps):
        convolved = convolved + inputs[tap : tap + count, :, :-2] * weights.convolution[tap]
    queries, keys, values = _silu(convolved).tensor_split([key_size, 2 * key_size], dim=2)
    queries, keys = (each / (sums(each * each) + LENGTH_EPS).sqrt() for each in (queries, keys))
    strength_logits, decay_logits = inputs[taps - 1 :, :, -2:].unbind(2)
    strengths = 1 / (1 + (-strength_logits).exp())
    steps = decay_logits + weights.step_bias
    softplus = steps.clamp(min=0) + (-steps.abs()).exp().log1p()
    decays = (-weights.log_rates.exp() * softplus).exp()
    return (
        queries[:, :, None] * key_size**-0.5,
        keys[:, :, None],
        values[..., None],
        strengths[..., None, None],
        decays[..., None, None],
    )


def _row_sums(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _silu(x: Tensor) -> Tensor:
    """`F.silu` computes the end of a row in another way than the rest, and `exp` does not."""
    return x / (1 + (-x).exp())
