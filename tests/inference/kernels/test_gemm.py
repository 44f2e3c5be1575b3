"""The GEMM's loaders, splits and fp8 inputs, against float64 products of the same values."""

from dataclasses import replace

import pytest
import torch
from inference.kernels.test_formats import narrow
from inference.kernels.test_tuned import (
    DEVICE,
    DTYPES,
    assert_near,
    draw,
    seeded,  # noqa: F401
    tuned,
)

from graphfence.inference.kernels.linear import gemm_tiles, weights
from graphfence.inference.kernels.linear.epilogue import epilogue
from graphfence.inference.kernels.linear.gemm import gemm
from graphfence.inference.kernels.linear.gemm_tiles import GemmTile
from graphfence.inference.kernels.linear.inputs import Source, prepare_inputs
from graphfence.inference.kernels.linear.ops import SILU
from graphfence.inference.kernels.linear.shuffled import can_shuffle

FP8 = torch.float8_e4m3fn
SHUFFLED = ["fp8", "fp8 in blocks", "int8 with one zero", "int4", "int4 by rows", "lossless"]


def with_fp8_inputs(matrix, group, skew=0):
    format = replace(matrix.format, input_group=group, input_skew=skew)
    matrix.hold(matrix.packed._replace(format=format))
    return matrix


def rounded(x, group, skew=0):
    """Each group of each token by itself, as compressed-tensors defines it."""
    groups = (torch.arange(x.shape[1], device=DEVICE) + skew) // (group or 1 << 30)
    result = x.double()
    for index in groups.unique():
        part = x[:, groups == index].float()
        scale = part.abs().amax(1, keepdim=True) / 448
        result[:, groups == index] = (part / scale).to(FP8).double() * scale
    return result


def near_fp8_values(tokens, columns, dtype):
    """Inputs that are never near a tie, where the last bit of a division would decide."""
    x = draw(tokens, columns, scale=60).clamp(-400, 400).to(FP8).float()
    x[:, ::16] = 448
    sizes = 2.0 ** (torch.arange(tokens, device=DEVICE) % 5 - 9)
    noise = torch.where(x == 448, 1, 1 + torch.rand_like(x) * 0.02)
    return (x * noise * sizes[:, None]).to(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [*SHUFFLED, "aligned mxfp4", "aligned fp8 blocks"])
@pytest.mark.parametrize(("run", "programs"), [(2, 0), (4, 100)])
def test_shuffled_weights_meet_their_own_columns(kind, dtype, run, programs):
    (matrix, plain), x = narrow(kind, 44, 600, dtype), draw(5, 600, dtype=dtype)
    assert can_shuffle(matrix.packed)
    inputs = prepare_inputs(Source(x), matrix.packed, "shuffled", run=run)
    out = x.new_full((5, 22), torch.nan)
    end = epilogue(out, bias=matrix.bias, activation=SILU)
    gemm(inputs, matrix.packed, end, GemmTile(32, 128, 8, 2, 2, programs))
    gate, up = (x.double() @ plain.weight.double().T + plain.bias).chunk(2, dim=1)
    assert_near(out, gate * gate.sigmoid() * up, dtype)


def test_inputs_round_as_pytorch_rounds_them():
    values = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (values[1:] + values[:-1]) / 2
    x = torch.cat([values, ties, ties * 1.001, ties * 0.999])
    x = torch.stack([x, -x]).to(DEVICE)
    matrix = with_fp8_inputs(narrow("fp8", 2, x.shape[1], torch.float16)[0], group=0)
    inputs = prepare_inputs(Source(x), matrix.packed, "natural")
    assert torch.equal(inputs.data.float(), x.to(FP8).float())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 9, pytest.param(200, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "group", "skew"),
    [("fp8", 0, 0), ("aligned fp8 blocks", 128, 0), ("fp8 in blocks", 128, 48), ("fp8", 32, 0)],
)
@pytest.mark.parametrize("card_has_fp8", [True, False])
def test_fp8_inputs(dtype, tokens, kind, group, skew, card_has_fp8, monkeypatch):
    # The interpreter has fp8 products, but not the instruction by which other loaders convert fp8.
    can_run = DEVICE == "cuda" or (tokens > 1 and group != 32 and not skew)
    monkeypatch.setattr(weights, "converts_fp8", lambda _: card_has_fp8 and can_run)
    (matrix, plain), x = narrow(kind, 32, 592, dtype), near_fp8_values(tokens, 592, dtype)
    residual = draw(tokens, 32, scale=0.01)
    found = tuned.project(x, with_fp8_inputs(matrix, group, skew), residual, 0.5)
    expected = residual + 0.5 * (rounded(x, group, skew) @ plain.weight.double().T + plain.bias)
    assert_near(found, expected, dtype)


def test_peaks_from_other_ranks_set_the_scales():
    (matrix, plain), x = narrow("fp8", 16, 64, torch.float16), near_fp8_values(3, 64, torch.float16)
    # So large a peak elsewhere leaves these columns only e4m3's subnormal numbers.
    wider = torch.cat([x.float(), x[:, :1].float() * 2**14], dim=1)
    found = tuned.project(x, with_fp8_inputs(matrix, 0), None, 1.0, peaks=wider[:, -1:])
    assert_near(found, rounded(wider, 0)[:, :-1] @ plain.weight.double().T, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int8", "int4", "fp8 inputs", "lossless"])
def test_every_tile_gives_the_same_right_bits_on_a_busy_card(kind, monkeypatch):
    """Tensor cores fall behind only on a full card: see `accumulate._completed`."""
    matrix, plain = narrow(kind.split()[0], 16384, 1024, torch.bfloat16)
    if kind == "fp8 inputs":
        with_fp8_inputs(matrix, 0)
    table = {"int8": "8 bits", "int4": "4 bits", "fp8 inputs": "fp8"}.get(kind, kind)
    x = near_fp8_values(64, 1024, torch.bfloat16)
    inputs = rounded(x, 0) if kind == "fp8 inputs" else x.double()
    for tile in {tile for shapes in gemm_tiles.DENSE[table].values() for tile in shapes.values()}:
        monkeypatch.setattr(gemm_tiles, "dense_tile", lambda *_, tile=tile: tile)
        first, *others = (tuned.project(x, matrix, None, 1.0) for _ in range(50))
        assert_near(first, inputs @ plain.weight.double().T, torch.bfloat16)
        assert all(torch.equal(first, other) for other in others), tile
