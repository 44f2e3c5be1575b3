"""The tuned exact products: on a GPU, or in the interpreter with a tensor core's order."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from checkpoints import logits_of, relative_error, write_checkpoint
from inference.kernels.test_formats import narrow
from inference.kernels.test_tuned import (
    DEVICE,
    batch_of,
    draw,
    integers,
    matrix_of,
    seeded,  # noqa: F401
    tuned,
    widened,
)
from tensor_cores import ordered_dot

from graphfence.distributed.group import Group
from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.config import read_config
from graphfence.inference.checkpoints.load import load_shard
from graphfence.inference.checkpoints.seeded.configs import seeded_config
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.kernels.experts.route import best_experts
from graphfence.inference.kernels.experts.routing import Routing
from graphfence.inference.kernels.linear import gemm_tiles
from graphfence.inference.kernels.linear.linear import Linear, add_limbs
from graphfence.inference.kernels.reference import reference
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.cache import PagedCache
from graphfence.inference.runtime.exact import exact_spec, require_fixed_order

HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


@pytest.fixture(autouse=True)
def in_order():
    with ordered_dot():
        yield


def part_of(matrix, rows=slice(None), columns=slice(None)):
    weight = matrix.weight[rows, columns]
    part = Linear(*weight.shape, matrix.bias is not None, device=DEVICE, dtype=HALF)
    part.weight.copy_(weight)
    if matrix.bias is not None:
        part.bias.copy_(matrix.bias[rows])
    part.chunk, part.exact = matrix.chunk, matrix.exact
    return part


def every_tile(monkeypatch, chunked):
    kind = "fixed point" if chunked else "exact"
    for choices in list(gemm_tiles.DENSE[kind].values()):
        for shape, choice in choices.items():
            monkeypatch.setitem(gemm_tiles.DENSE, kind, {1 << 30: {shape: choice}})
            yield


def test_a_whole_product_has_one_result_in_any_tile_batch_and_shard(monkeypatch):
    matrix, norm = matrix_of(40, 200, HALF, 0.1, bias=True), draw(200, dtype=HALF)
    hidden, matrix.exact = draw(70, 200), True
    logits = tuned.head(hidden, norm, matrix, 1e-5, 0.5)
    inner = tuned.gate_up(hidden, norm, matrix, 1e-5)
    x = torch.rms_norm(hidden, (200,), norm.float(), 1e-5).to(HALF).double()
    expected = x @ matrix.weight.double().T
    torch.testing.assert_close(logits.double(), expected * 0.5, atol=2e-3, rtol=0)
    gate, up = (expected + matrix.bias).chunk(2, dim=1)
    torch.testing.assert_close(inner.double(), gate * gate.sigmoid() * up, atol=1e-2, rtol=1e-2)
    for _ in every_tile(monkeypatch, False):
        found = tuned.head(hidden[5:6].clone(), norm, part_of(matrix, slice(7, 30)), 1e-5, 0.5)
        assert torch.equal(found, logits[5:6, 7:30])
        assert torch.equal(tuned.gate_up(hidden[3:12].clone(), norm, matrix, 1e-5), inner[3:12])


@pytest.mark.parametrize(("chunk", "columns"), [(128, 600), (256, 1300), (24, 120), (96, 480)])
def test_uneven_shards_add_up_to_one_rank_s_bits(chunk, columns, monkeypatch):
    matrix, x = matrix_of(20, columns, HALF, 0.1, bias=True), draw(70, columns, dtype=HALF)
    matrix.chunk, residual = chunk, draw(70, 20, scale=100.0)
    whole = tuned.project(x, matrix, residual, 0.7)
    expected = residual + 0.7 * (x.double() @ matrix.weight.double().T + matrix.bias)
    torch.testing.assert_close(whole.double(), expected, atol=1e-5, rtol=1e-7)
    edges = (0, chunk, 4 * chunk, columns)
    for _ in every_tile(monkeypatch, True):
        sums, limbs = [], torch.zeros((3, 9, 3, 20), device=DEVICE)
        for rank, part in enumerate(map(slice, edges, edges[1:])):
            own = x[:9, part], part_of(matrix, columns=part), None if rank else residual[:9], 0.7
            sums.append(tuned.project(*own, partial=True))
            tuned.project(*own, partial=True, out=limbs[rank])
        assert torch.equal(add_limbs(sums[2] + sums[0] + sums[1]), whole[:9])
        assert torch.equal(add_limbs(limbs.sum(0)), whole[:9])


@pytest.mark.parametrize("kind", ["fp8 in blocks", "int4", "int4 scattered", "mxfp4", "lossless"])
def test_a_narrow_matrix_gives_the_bits_of_its_values(kind):
    (matrix, plain), x = narrow(kind, 16, 168, HALF), draw(3, 168, dtype=HALF)
    matrix.chunk = plain.chunk = 24
    assert torch.equal(tuned.project(x, matrix, None, 1.0), tuned.project(x, plain, None, 1.0))


def test_a_term_past_the_limit_is_nan_even_where_another_would_cancel_it():
    matrix, x = matrix_of(16, 64, HALF), torch.full((1, 64), 64.0, dtype=HALF, device=DEVICE)
    matrix.chunk = 32
    matrix.weight[0], matrix.weight[1], matrix.weight[1, 32:] = 1024, 2048, -2048
    found = tuned.project(x, matrix, None, 1.0)[0]
    assert found[0] == 2**22 and found[1].isnan() and found[2:].isfinite().all()


def test_experts_add_up_to_the_same_bits_alone_and_on_uneven_shards():
    matrix, x = matrix_of(3 * 20, 80, HALF, 0.1, bias=True), draw(5, 2, 80, dtype=HALF)
    plain = widened(matrix)
    matrix.chunk, logits, residual = 16, draw(5, 3), draw(5, 20)
    routing, lone = (
        Routing(3, *best_experts(rows, 2, True, True)) for rows in (logits, logits[3:4])
    )
    whole = tuned.project(x, matrix, residual, 0.7, routing=routing)
    expected = reference.project(x.float(), plain, residual, 0.7, routing=routing)
    torch.testing.assert_close(whole, expected, atol=1e-5, rtol=0)
    sums = [
        tuned.project(
            x[3:4, :, part], part_of(matrix, columns=part), added, 0.7, routing=lone, partial=True
        )
        for part, added in ((slice(48), residual[3:4]), (slice(48, 80), None))
    ]
    assert torch.equal(add_limbs(sum(sums)), whole[3:4])


@pytest.mark.parametrize("family", ["gpt_oss", "olmo2", "gemma3_text"])
def test_a_traced_decoder_gives_transformers_logits_and_a_lone_token_s_bits(family, tmp_path):
    peer = write_checkpoint(tmp_path, family)
    weights = find_weights(open_checkpoint(str(tmp_path)))
    weights = replace(weights, spec=exact_spec(weights.spec, True))
    decoder = Decoder(weights.spec, Group(), tuned, torch.device(DEVICE), torch.float16)
    load_shard(decoder, weights)
    cache = PagedCache(decoder)
    cache.grow(4)

    def logits(step, tokens):
        batch = replace(batch_of([0] * len(tokens))[0], tokens=integers(tokens))
        return decoder.logits(step(batch.tokens, [batch] * 2, cache.states)).cpu()

    found = logits(torch.compile(decoder, backend="aot_eager", fullgraph=True), [5, 77])
    assert relative_error(found, torch.cat([logits_of(peer, [5]), logits_of(peer, [77])])) < 3e-3
    assert torch.equal(logits(decoder, [77]), found[1:])


def test_a_card_whose_order_follows_the_tile_is_refused():
    spec = exact_spec(read_config(seeded_config("random:micro") | {"hidden_size": 16})[1], True)
    decoder = Decoder(spec, Group(0, 8), tuned, torch.device(DEVICE), HALF)
    decoder.layers[0].attention.out.weight.normal_()
    require_fixed_order(decoder)
    decoder.ops = Mock(
        project=lambda x, *rest, **how: tuned.project(x, *rest, **how) * (1 + len(x) * 1e-15)
    )
    with pytest.raises(InputError, match="cannot be exact"):
        require_fixed_order(decoder)
