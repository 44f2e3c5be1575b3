"""The `random:NAME` models: Llama shapes with seeded weights, the same on every device and rank."""

import zlib

import torch
from torch import Tensor

from graphfence.errors import InputError, one_line
from graphfence.inference.checkpoints.rope import default_frequencies
from graphfence.inference.kernels import noise
from graphfence.inference.models.spec import LayerSpec, Rope, Spec

PREFIX = "random:"
ROPE_THETA = 500_000.0
# layers, width, MLP width, heads, KV heads, vocabulary, context, tied
_SHAPES = {
    "micro": (2, 256, 688, 8, 4, 1000, 2048, False),
    "1b": (16, 2048, 8192, 32, 8, 128_256, 131_072, True),
    "8b": (32, 4096, 14_336, 32, 8, 128_256, 131_072, False),
    "70b": (80, 8192, 28_672, 64, 8, 128_256, 131_072, False),
}


def seeded_spec(model: str) -> Spec:
    shape = _SHAPES.get(model.removeprefix(PREFIX))
    if shape is None:
        names = ", ".join(PREFIX + name for name in _SHAPES)
        raise InputError(f"there is no {one_line(model)}: use {names}")
    layers, width, mlp, heads, kv_heads, vocabulary, context, tied = shape
    head_width = width // heads
    return Spec(
        vocabulary=vocabulary,
        width=width,
        mlp=mlp,
        heads=heads,
        kv_heads=kv_heads,
        head_width=head_width,
        context=context,
        layers=(LayerSpec(Rope(default_frequencies(ROPE_THETA, head_width))),) * layers,
        attention_scale=head_width**-0.5,
        tied=tied,
    )


class SeededWeights:
    def read_into(
        self, out: Tensor, name: str, shape: tuple[int, ...], block: tuple[range, ...]
    ) -> None:
        rows, *columns = (torch.arange(part.start, part.stop, device=out.device) for part in block)
        key = noise.mix(noise.mix(rows) + zlib.crc32(name.encode()))
        if columns:
            # A variance of 1 / fan-in keeps activations and logits near 1.
            values = (noise.uniform(key[:, None], columns[0]) - 0.5) * (12 / shape[1]) ** 0.5
        else:
            values = noise.uniform(key, rows) * 0.5 + 0.75
        # Rounded, so that float32 and bfloat16 hold the same model.
        out.copy_(values.bfloat16())
