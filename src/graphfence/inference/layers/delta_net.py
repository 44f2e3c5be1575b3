"""The gated delta net: linear attention with a recurrent state. The ranks divide its value heads.

`kernels/recurrent/arguments.py` has its equations.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn

from graphfence.inference.kernels.batch import Batch
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.recurrent.arguments import (
    DeltaNetHeads,
    DeltaNetState,
    DeltaNetWeights,
    ring_width,
)
from graphfence.inference.layers.base import STATE_TABLE, Mixer, State, StateSpec, SublayerModule
from graphfence.inference.layers.linear import RankContext
from graphfence.inference.layers.parameters import (
    Features,
    Parameters,
    ParameterSpec,
    TensorSlice,
    linear,
    replicated,
    vector,
)
from graphfence.inference.layers.shard import ExactChunks, RankLimit, Shard


@dataclass(frozen=True, kw_only=True)
class DeltaNet(Mixer):
    """`heads` counts the value heads. A group of them shares one head of queries and keys."""

    name: ClassVar[str] = "delta_net"
    key_heads: int
    key_size: int
    value_size: int
    # How many tokens the convolution spans.
    taps: int
    # Whether the checkpoint fuses the projections into `in_proj_qkvz` and `in_proj_ba`, which hold
    # all the rows of one group of heads, then all those of the next, and so on.
    grouped_rows: bool = False

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    def heads_of(self, shard: Shard) -> tuple[range, range]:
        """A rank's value heads, and the key heads that they use. Two ranks may share a key head."""
        values = shard.heads(self.heads)
        return values, range(values[0] // self.group, values[-1] // self.group + 1)

    def rank_limit(self, exact: ExactChunks | None) -> RankLimit:
        return RankLimit(self.heads, f"this model's delta nets have {self.heads} value heads")

    def sharding(self, shard: Shard) -> dict[str, range]:
        return {"delta net heads": shard.heads(self.heads)}

    def parameters(self, shard: Shard) -> Parameters:
        value_heads, key_heads = self.heads_of(shard)
        hidden, each_head = replicated(self.hidden_size), Features(self.heads, [value_heads])
        keys, values = _rows(key_heads, self.key_size), _rows(value_heads, self.value_size)
        key_width, value_width = self.key_heads * self.key_size, self.heads * self.value_size
        # The convolution's channels are all the queries, then the keys, and then the values.
        held = [keys, _moved(keys, key_width), _moved(values, 2 * key_width)]
        channels, outputs = (
            Features(2 * key_width + value_width, held),
            Features(value_width, [values]),
        )
        projections = {"in_proj_qkv": channels, "in_proj_z": outputs}
        gates = {"in_proj_b": each_head, "in_proj_a": each_head}
        if self.grouped_rows:
            projections, gates = self._grouped(value_heads, key_heads)

        def stacked(name: str, modules: dict[str, Features], role: str) -> Parameters:
            names, rows = [f"linear_attn.{each}" for each in modules], list(modules.values())
            return linear(name, modules=names, outputs=rows, inputs=hidden, role=role)

        shape, whole = (channels.total, 1, self.taps), (range(1), range(self.taps))
        filters = (TensorSlice("linear_attn.conv1d.weight", shape, (part, *whole)) for part in held)
        return {
            **stacked("qkvz", projections, role="projection"),
            # Like a router it is small, and an error in a decay adds up, so it is never quantized.
            **stacked("gates", gates, role="router"),
            "convolution": ParameterSpec(tuple(filters)),
            "log_rates": replace(vector("linear_attn.A_log", each_head), dtype=torch.float32),
            "step_bias": replace(vector("linear_attn.dt_bias", each_head), dtype=torch.float32),
            # Unlike the layer's other norms, this one is stored with no offset.
            "head_norm": vector("linear_attn.norm.weight", replicated(self.value_size)),
            **linear(
                "out",
                modules=["linear_attn.out_proj"],
                outputs=[hidden],
                inputs=outputs,
                chunk=shard.exact.of_head(self.value_size) if shard.exact else 0,
            ),
        }

    def state(self, shard: Shard, dtype: torch.dtype) -> dict[str, StateSpec]:
        memory = StateSpec(
            heads=shard.heads(self.heads),
            shape=(self.key_size, self.value_size),
            dtype=torch.float32,
            paged=False,
        )
        inputs = (self.taps, ring_width(self.key_size, self.value_size))
        return {
            "memory": memory,
            "lengths": replace(memory, shape=(), dtype=torch.int32),
            "inputs": replace(memory, shape=inputs, grows_with_drafts=True),
        }

    def exact_terms(self, exact: ExactChunks) -> int:
        return self.heads * self.value_size // exact.of_head(self.value_size)

    def build(self, shard: Shard, device: torch.device, dtype: torch.dtype) -> nn.Module:
        return DeltaNetModule(self, shard, device, dtype)

    def _grouped(
        self, value_heads: range, key_heads: range
    ) -> tuple[dict[str, Features], dict[str, Features]]:
        """With `grouped_rows`: the rows that give a rank the same order as separate modules do."""
        group, key_size, value_size = self.group, self.key_size, self.value_size
        stride = 2 * key_size + 2 * group * value_size
        queries = [_moved(range(key_size), head * stride) for head in key_heads]
        keys = [_moved(rows, key_size) for rows in queries]
        values, strengths = [], []
        for key_head, within in (divmod(head, group) for head in value_heads):
            first = key_head * stride + 2 * key_size + within * value_size
            values.append(_moved(range(value_size), first))
            strengths.append(_moved(range(1), 2 * group * key_head + within))
        output_gates = [_moved(rows, group * value_size) for rows in values]
        decays = [_moved(rows, group) for rows in strengths]
        projections = Features(self.key_heads * stride, [*queries, *keys, *values, *output_gates])
        gates = Features(2 * self.heads, [*strengths, *decays])
        return {"in_proj_qkvz": projections}, {"in_proj_ba": gates}


def _rows(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


def _moved(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)


class DeltaNetModule(SublayerModule[DeltaNet]):
    # The queries, the keys, the values, and the gates of the outputs.
    qkvz: Linear
    # The logits of each head's strength, and then those of its decay.
    gates: Linear
    out: Linear
    convolution: Tensor
    log_rates: Tensor
    step_bias: Tensor
    head_norm: Tensor

    def __init__(
        self, spec: DeltaNet, shard: Shard, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(spec, shard, device, dtype)
        self.heads = DeltaNetHeads(spec.group, skipped=shard.heads(spec.heads).start % spec.group)

    def forward(self, rank: RankContext, hidden: Tensor, batch: Batch, state: State) -> Tensor:
        weights = DeltaNetWeights(self.convolution, self.log_rates, self.step_bias, self.head_norm)
        pool = DeltaNetState(state["memory"], state["lengths"], state["inputs"], state[STATE_TABLE])
        mixed = rank.ops.delta_net(
            hidden, self.norm, self.qkvz, self.gates, self.eps, weights, self.heads, batch, pool
        )
        return self.add_output(rank, mixed, self.out, residual=hidden)
