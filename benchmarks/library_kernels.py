"""Our kernels beside the best library kernel for the same work, on one Hopper GPU.

python benchmarks/library_kernels.py [products] [experts] [attention] [delta]

A row has both median times and the relative error between the two results. The calls run in CUDA
graphs, on random data, and rotate among copies of the weights or caches so that those are not in
L2. Our dependent launches overlap with the call before them, as they do in a step.

Some rows need `humming-kernels`, `flashinfer-python` or `fla-core`. Those compile their kernels in
the first run, which takes minutes. A library that is missing or fails says so on its own row.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from library_mixers import attention, delta
from library_timing import DEVICE, DTYPE, EPS, ROW, Side, compare, describe, random
from torch import Tensor, nn

from graphfence.inference.checkpoints.quantized.entry import Scheme
from graphfence.inference.checkpoints.quantized.repack import quantize
from graphfence.inference.kernels import tuned
from graphfence.inference.kernels.experts.route import best_experts
from graphfence.inference.kernels.experts.routing import Routing
from graphfence.inference.kernels.linear.formats import Packed
from graphfence.inference.kernels.linear.inputs import Source, prepare_inputs
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.linear.ops import SILU
from graphfence.inference.kernels.linear.project import linear_product

# The [outputs, inputs] of the projections in a layer of `random:8b`.
PROJECTIONS = ((6144, 4096), (4096, 4096), (28_672, 4096), (4096, 14_336))
LAYER_COPIES, PRODUCT_TOKENS = 6, (8, 64, 512)
SCHEMES = {
    "bfloat16": None,
    "fp8": Scheme(code="fp8", input_group=0),
    "int4": Scheme(code="int4", group=128, scale_dtype="bfloat16", zeros=True),
}
# The experts of `random:30b-a3b`.
EXPERTS, CHOSEN, WIDTH, EXPERT_WIDTH = 128, 8, 2048, 768
EXPERT_TOKENS = (64, 512, 2048)
# A layer's experts are many times larger than L2, so all the calls of a pass share one copy.
EXPERT_CALLS = 3


def random_linear(*, rows: int, columns: int, scheme: Scheme | None = None) -> Linear:
    matrix, weight = (
        Linear(rows, columns, device="meta"),
        random(rows, columns, scale=columns**-0.5),
    )
    if scheme is None:
        matrix.hold(Packed(format=None, values=weight))
    else:
        format = scheme.format(columns=range(columns), width=columns, dtype=DTYPE)
        matrix.hold(quantize(weight.float(), kept=slice(None), format=format).packed(format))
    return matrix


def our_product(x: Tensor, matrix: Linear) -> Tensor:
    out = x.new_empty((len(x), matrix.shape[0]))
    tensors, format = matrix.operands
    linear_product(out=out, x=x, tensors=tensors, format=format)
    return out


def cublas_product(x: Tensor, matrix: Linear) -> Tensor:
    return torch.mm(x, matrix.weight.T)


def scaled_product(x: Tensor, matrix: Linear, *, fast: bool) -> Tensor:
    """PyTorch has no single kernel that quantizes the activations, so ours does that here too."""
    weight = matrix.packed
    inputs = prepare_inputs(source=Source(x), weight=weight, loader="fp8")
    return torch._scaled_mm(
        inputs.data,
        weight.values.view(torch.float8_e4m3fn).T,
        scale_a=inputs.scales.view(-1, 1),
        scale_b=weight.scales.view(1, -1),
        out_dtype=DTYPE,
        use_fast_accum=fast,
    )


@functools.cache
def humming_layer(matrix: Linear) -> nn.Module:
    """The same codes, scales and zeros in Humming's layout."""
    from humming.layer import HummingLayer

    weight, (rows, columns) = matrix.packed, matrix.shape
    layer = HummingLayer(
        shape_n=rows,
        shape_k=columns,
        weight_config={"dtype": "uint4", "group_size": weight.format.group, "has_zero_point": True},
        torch_dtype=DTYPE,
    ).to(DEVICE)
    # Humming packs eight codes of a row into an int32, and the zeros of eight rows.
    zeros = (weight.zeros[0::2] | weight.zeros[1::2] << 4).T.contiguous().view(torch.int32).T
    codes = weight.values.view(torch.int32)
    layer.load_from_tensors({"weight": codes, "weight_scale": weight.scales, "zero_point": zeros})
    layer.transform()
    return layer


def humming_product(x: Tensor, matrix: Linear) -> Tensor:
    """It names Humming's own choice of tiles. Otherwise those of every batch size are compiled."""
    from humming.tune import get_heuristics_config

    layer = humming_layer(matrix)
    return layer(x, tuning_config=get_heuristics_config(layer.humming_config, shape_m=len(x)))


LIBRARY_PRODUCTS = {
    "bfloat16": {"cuBLAS": cublas_product},
    "fp8": {
        "torch._scaled_mm": partial(scaled_product, fast=False),
        "torch._scaled_mm, fast accumulation": partial(scaled_product, fast=True),
    },
    "int4": {"Humming": humming_product},
}


def product_side(
    product: Callable[[Tensor, Linear], Tensor],
    *,
    inputs: Sequence[Tensor],
    layers: Sequence[Sequence[Linear]],
) -> Side:
    def project(layer: Sequence[Linear]) -> list[Tensor]:
        return [product(x, matrix) for x, matrix in zip(inputs, layer, strict=True)]

    return Side(calls=[partial(project, each) for each in layers], result=partial(torch.cat, dim=1))


def products() -> None:
    """The sum of a layer's four projections, from bfloat16 to bfloat16 with nothing fused in."""
    for kind, scheme in SCHEMES.items():
        layers = [
            [random_linear(rows=n, columns=k, scheme=scheme) for n, k in PROJECTIONS]
            for _ in range(LAYER_COPIES)
        ]
        for tokens in PRODUCT_TOKENS:
            inputs = [random(tokens, columns) for _, columns in PROJECTIONS]
            side = partial(product_side, inputs=inputs, layers=layers)
            compare(
                f"products, {kind}, {tokens} tokens",
                ours=side(our_product),
                libraries={name: partial(side, f) for name, f in LIBRARY_PRODUCTS[kind].items()},
            )
    humming_layer.cache_clear()


def compare_experts(*, tokens: int, gate_up: Linear, down: Linear) -> None:
    """Neither side's time includes the routing or the sorting of tokens by expert.

    Ours always includes the norm, the activation and the sum over a token's experts. One row gives
    PyTorch those as eager ops, and one times its two products alone, which is a lower bound.
    """
    hidden, norm = random(tokens, WIDTH).float(), random(WIDTH)
    logits = random(tokens, EXPERTS).float()
    choice = best_experts(logits, chosen=CHOSEN, renormalizes=True, always_groups=True)
    routing = Routing(EXPERTS, *choice)

    def ours() -> Tensor:
        inner = tuned.experts_gate_up(
            hidden, norm_weight=norm, matrix=gate_up, eps=EPS, activation=SILU, routing=routing
        )
        return tuned.project(inner, matrix=down, residual=None, scale=1.0, routing=routing)

    pairs = routing.experts.flatten().long()
    order = pairs.argsort()
    sources, places, wide_norm = order // CHOSEN, order.argsort(), norm.float()
    shares = routing.weights.flatten()[order, None].to(DTYPE)
    ends = pairs.bincount(minlength=EXPERTS).cumsum(0).int()

    def grouped(x: Tensor, matrix: Linear) -> Tensor:
        return torch._grouped_mm(x, matrix.weight.unflatten(0, (EXPERTS, -1)).mT, offs=ends)

    def gathered() -> Tensor:
        return F.rms_norm(hidden, (WIDTH,), weight=wide_norm, eps=EPS).to(DTYPE)[sources]

    def activated(both: Tensor) -> Tensor:
        gate, up = both.chunk(2, dim=1)
        return F.silu(gate) * up * shares

    def summed(terms: Tensor) -> Tensor:
        return terms[places].view(tokens, CHOSEN, WIDTH).sum(1, dtype=torch.float32)

    def whole() -> Tensor:
        return summed(grouped(activated(grouped(gathered(), gate_up)), down))

    def products_alone() -> Side:
        x = gathered()
        inner = activated(grouped(x, gate_up))
        calls = [lambda: (grouped(x, gate_up), grouped(inner, down))] * EXPERT_CALLS
        return Side(calls=calls, result=lambda outputs: summed(outputs[1]))

    for name, build in {
        "torch._grouped_mm and eager ops": lambda: Side(calls=[whole] * EXPERT_CALLS),
        "torch._grouped_mm, products alone": products_alone,
    }.items():
        side = Side(calls=[ours] * EXPERT_CALLS)
        compare(f"experts, {tokens} tokens", ours=side, libraries={name: build})


def experts() -> None:
    gate_up = random_linear(rows=EXPERTS * 2 * EXPERT_WIDTH, columns=WIDTH)
    down = random_linear(rows=EXPERTS * WIDTH, columns=EXPERT_WIDTH)
    for tokens in EXPERT_TOKENS:
        compare_experts(tokens=tokens, gate_up=gate_up, down=down)


GROUPS = {"products": products, "experts": experts, "attention": attention, "delta": delta}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)} (default: all)")
    names = parser.parse_args().groups or list(GROUPS)
    if unknown := [name for name in names if name not in GROUPS]:
        parser.error(f"there is no group {unknown[0]}: choose from {', '.join(GROUPS)}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    # A graph cannot be captured on the default stream.
    torch.cuda.set_stream(torch.cuda.Stream())
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(ROW.format("case", "our µs", "library", "its µs", "error"), flush=True)
    for name in names:
        try:
            GROUPS[name]()
        except Exception as error:
            print(f"{name}: {describe(error)}", flush=True)


if __name__ == "__main__":
    main()
