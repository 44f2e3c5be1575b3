"""Each narrow format against arithmetic, and each kernel on it against its reference."""

import pytest
import torch
from inference.kernels.test_tuned import (
    DEVICE,
    DTYPES,
    EPS,
    assert_near,
    batch_of,
    draw,
    integers,
    seeded,  # noqa: F401
    tuned,
    widened,
)

from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.kernels.linear import lossless, weights
from graphfence.inference.kernels.linear.formats import BITS, Format, Packed, dequantize, pack_codes
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.kernels.reference import reference

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
KINDS = {
    "fp8": {"code": "fp8"},
    "fp8 in blocks": {"code": "fp8", "group": 128, "skew": 48},
    "int8": {"code": "int8"},
    "int8 with one zero": {"code": "int8", "zeros": True},
    "int8 with zeros": {"code": "int8", "group": 24, "skew": 3, "zeros": True},
    "int4": {"code": "int4", "group": 128, "zeros": True, "scale_dtype": "bfloat16"},
    "int4 in small groups": {"code": "int4", "group": 8},
    "int4 by rows": {"code": "int4", "scale_dtype": "float16"},
    "int4 scattered": {"code": "int4", "group": 32, "zeros": True, "orders": 2},
    "mxfp4": {"code": "fp4", "group": 32, "skew": 16, "scale_dtype": "uint8"},
    "lossless": {"code": "lossless", "outliers": 12},
}
ALIGNED = {
    "aligned mxfp4": KINDS["mxfp4"] | {"skew": 0},
    "aligned fp8 blocks": KINDS["fp8 in blocks"] | {"skew": 0},
}


def narrow(kind, rows, columns, dtype):
    """A matrix, and a plain one with the values that it should have."""
    fields = (KINDS | ALIGNED)[kind]
    group, skew = fields.get("group") or columns, fields.get("skew", 0)
    groups = -(-(columns + skew) // group)
    format = Format(columns=columns, dtype=str(dtype)[6:], groups=groups, **fields)
    if kind == "lossless":
        values = (torch.randn(rows, columns) * columns**-0.5).bfloat16()
        values[::2, 3], values[1::3, -1], values[:, 7], values[5] = 3e-7, -2e-6, 0, values[5] / 1e4
        values[5, 11] = 1
        held, scales, outliers = lossless.pack(values, format.padded, format.outliers)
        assert outliers[5].any()
        tensors = held, scales, None, None, outliers
    else:
        codes = torch.randint(1 << BITS[format.code], (rows, columns), dtype=torch.uint8)
        of_column = ((torch.arange(columns) + skew) // group).expand(rows, -1)
        orders = zeros = None
        if format.orders:
            orders = torch.randint(groups, (2, format.padded), dtype=torch.int32)
            of_column = orders[:, :columns].repeat_interleave(rows // 2, 0).long()
        if format.code == "fp8":
            codes[codes & 127 == 127] = 1
            numbers = codes.view(torch.float8_e4m3fn).float()
        elif format.code == "fp4":
            numbers = E2M1[codes.long()]
        elif format.zeros:
            zeros = torch.randint(1 << BITS[format.code], (rows, groups), dtype=torch.uint8)
            numbers = codes.float() - zeros.gather(1, of_column)
        else:
            numbers = codes.float() - 2 ** (BITS[format.code] - 1)
        factors = (torch.rand(rows, groups) + 0.5) / numbers.std() * columns**-0.5
        if format.scale_dtype == "uint8":
            scales = (factors.log2() + 127).to(torch.uint8)
            factors = 2.0 ** (scales.float() - 127)
        else:
            factors = scales = factors.to(getattr(torch, format.scale_dtype))
        values = numbers * factors.float().gather(1, of_column)
        tensors = pack_codes(codes, format), scales, zeros, orders
    matrix, plain = (Linear(rows, columns, True, device=DEVICE, dtype=dtype) for _ in range(2))
    matrix.hold(Packed(format, *(each if each is None else each.to(DEVICE) for each in tensors)))
    plain.weight.copy_(values)
    plain.bias.copy_(matrix.bias.copy_(draw(rows)))
    return matrix, plain


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_reference_ops_see_the_values(kind, dtype):
    matrix, plain = narrow(kind, 38, 203, dtype)
    for rows in (slice(None), slice(17, 30), integers([37, 0, 5, 5])):
        assert torch.equal(dequantize(matrix.packed, rows), plain.weight[rows])
    x, tokens = draw(3, 203, dtype=dtype), integers([9, 10, 47, 48])
    found, expected = (reference.linear(x, m, m.bias) for m in (matrix, plain))
    torch.testing.assert_close(found, expected)
    assert torch.equal(*(reference.embed(tokens, m, 10, 3.0) for m in (matrix, plain)))


def test_every_bfloat16_comes_back_with_its_bits():
    every = torch.arange(-(2**15), 2**15).to(torch.int16)
    for bits in (every[torch.randperm(2**16)].view(-1, 128), every.view(-1, 64)):
        found = lossless.unpack(*lossless.pack(bits.view(torch.bfloat16), bits.shape[1], 127))
        assert torch.equal(found.view(torch.int16), bits)
    assert lossless.pack(every[::64].view(torch.bfloat16)[None], 1024, 127) is None


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_tile_has_the_values(kind, dtype):
    matrix, plain = narrow(kind, 10, 555, dtype)
    assert torch.equal(weights.dequantized(matrix.packed), plain.weight)
    tokens = integers([9, 10, 15, 20])
    assert torch.equal(tuned.embed(tokens, matrix, 10, 3.0), reference.embed(tokens, plain, 10, 3))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("tokens", "columns"), [(1, 2100), (1, 1024), (1, 35), (3, 600), (32, 256)]
)
def test_products(kind, dtype, tokens, columns):
    matrix, plain = narrow(kind, 14, columns, dtype)
    x, residual = draw(tokens, columns, dtype=dtype), draw(tokens, 14)
    expected = reference.project(*widened((x, plain, residual, 0.5)))
    assert_near(tuned.project(x, matrix, residual, 0.5), expected, dtype)
    hidden, norm = draw(tokens, columns, scale=300), draw(columns, dtype=dtype)
    expected = reference.head(*widened((hidden, norm, plain, EPS, 0.25)))
    assert_near(tuned.head(hidden, norm, matrix, EPS, 0.25), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["fp8", "int4", "lossless"])
@pytest.mark.parametrize(("decodes", "chunks"), [([13], []), ([17, 0], []), ([3], [(2, 64)])])
def test_fused_products(kind, dtype, decodes, chunks):
    (batch, pages), angles = batch_of(decodes, chunks), draw(80, 8)
    matrix, plain = narrow(kind, 4 * 16, 160, dtype)
    inputs = draw(len(batch.tokens), 160), draw(160, dtype=dtype)
    expected = reference.gate_up(*widened((*inputs, plain, EPS)))
    assert_near(tuned.gate_up(*inputs, matrix, EPS), expected, dtype)
    cache = (draw(pages, 1, PAGE_TOKENS, 16, dtype=dtype) for _ in range(2))
    rest = None, EPS, torch.cat([angles.cos(), angles.sin()], 1), batch, *cache
    expected = reference.qkv(*widened((*inputs, plain, *rest)))
    assert_near(tuned.qkv(*inputs, matrix, *rest), expected, dtype)
