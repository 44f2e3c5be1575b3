"""The `inductor` baselines: gpt-fast's recipe applied to our reference ops."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.errors import InputError
from graphfence.inference.kernels.batch import PAGE_TOKENS, Batch
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.reference import Reference
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.modes import BoundStep, Compiled, Function, Trees
from graphfence.inference.runtime.runner import Result, Runner
from graphfence.inference.scheduling.plan import Plan


class _OnCpu(Compiled):
    """Stock Inductor on static shapes, with a step that `prefills` left eager."""

    prefills = False

    def compile(self, function: Function) -> Function:
        compiled = torch.compile(function, options=self.options, fullgraph=True, dynamic=False)
        return lambda *arguments: (function if self.prefills else compiled)(*arguments)

    def vary(self, tensor: Tensor, dimension: int) -> None:
        """Every size is compiled on its own."""


class _OnGpu(_OnCpu, Trees):
    """That, with CUDA graph trees and coordinate descent tuning."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.options["coordinate_descent_tuning"] = True

    def run(self, shape: Hashable, call: BoundStep) -> Tensor | None:
        return call() if self.prefills else super().run(shape, call)


class Baseline(Runner):
    """For sequences of at most `longest` tokens. Its matrices are plain, or int8 by rows."""

    def __init__(self, decoder: Decoder, longest: int) -> None:
        if decoder.spec.is_recurrent:
            raise InputError("the inductor peer has no recurrent layers: leave it out")
        self._mode = (_OnGpu if decoder.device.type == "cuda" else _OnCpu)(decoder.device)
        super().__init__(decoder, self._mode)
        self._static = Reference(partial(_attend, -(-longest // PAGE_TOKENS)))
        self._eager = Reference()
        quantized = [each for each in decoder.modules() if isinstance(each, Linear) and each.format]
        for matrix in quantized:
            signed = matrix.packed.values[:, : matrix.shape[1]] ^ 128
            matrix.signed = torch.nn.Parameter(signed.view(torch.int8), requires_grad=False)
        if quantized:
            self._static.linear = self._eager.linear = _int8_linear

    def launch(self, plan: Plan) -> Callable[[], Result]:
        self._mode.prefills = bool(plan.chunks)
        self.decoder.ops = self._eager if plan.chunks else self._static
        return super().launch(plan)


def _int8_linear(x: Tensor, matrix: Any, bias: Tensor | None) -> Tensor:
    """Inductor fuses the conversion into its matrix-vector product."""
    out = F.linear(x, matrix.signed.to(x.dtype)) * matrix.scales[:, 0].to(x.dtype)
    return out if bias is None else out + bias


def _attend(
    pages: int,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    *,
    scale: float,
    window: int,
    group: int,
    skipped: int,
    sinks: Tensor | None,
    **_: object,
) -> Tensor:
    """Attention of decodes, over a fixed number of pages and behind a mask."""
    if sinks is not None:
        raise InputError("the inductor peer has no attention sinks: leave it out")
    (tokens, heads, width), kv_heads = queries.shape, keys.shape[1]
    table = batch.page_table[batch.slots, :pages]
    key, value = (cache[table].transpose(1, 2).flatten(2, 3) for cache in (keys, values))
    age = batch.positions[:, None, None, None] - torch.arange(key.shape[2], device=keys.device)
    visible = (age >= 0) & (age < window) if window else age >= 0
    queries = F.pad(queries, (0, 0, skipped, kv_heads * group - heads - skipped))
    grouped = queries.view(tokens, kv_heads, group, width)
    mixed = F.scaled_dot_product_attention(grouped, key, value, visible, scale=scale)
    return mixed.reshape(tokens, -1, width)[:, skipped : skipped + heads].flatten(1)
