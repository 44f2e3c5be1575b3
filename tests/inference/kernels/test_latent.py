"""Latent attention on Triton and in the reference, against attention with whole keys and values."""

from dataclasses import replace

import pytest
import torch
from inference.kernels.test_targets import CARDS, compiled
from inference.kernels.test_tuned import (
    DEVICE,
    DTYPES,
    assert_near,
    batch_of,
    draw,
    matrix_of,
    seeded,  # noqa: F401
    tuned,
)

from graphfence.inference.kernels.batch import PAGE_TOKENS
from graphfence.inference.kernels.latent import reference

# The heads, the latent, and a head's unrotated part, rotated part and value.
SMALL, GLM, DEEPSEEK = (3, 20, 10, 6, 7), (20, 512, 192, 64, 256), (128, 512, 128, 64, 128)
EPS = 1e-6
GPU = pytest.mark.gpu


def inputs_of(sizes, tokens, dtype):
    """The first five arguments of `attend_latents`."""
    heads, rank, plain, rotated, value = sizes
    up, angles = (
        matrix_of(heads * (plain + value), rank, dtype, rank**-0.5),
        draw(5000, rotated // 2),
    )
    queries, compressed = (
        draw(tokens, heads, plain + rotated),
        draw(tokens, rank + rotated, scale=2),
    )
    norm = (1 + draw(rank, scale=0.2)).to(dtype)
    return queries, compressed, norm, up, torch.cat([angles.cos(), angles.sin()], 1)


def cache_for(batch, pages, count, width, dtype):
    """Only the rows of earlier steps are finite."""
    cache = torch.full((pages, 1, PAGE_TOKENS, width), torch.nan, dtype=dtype, device=DEVICE)
    for slot in batch.slots[:count].unique().tolist():
        earlier = torch.arange(int(batch.positions[batch.slots == slot].min()), device=DEVICE)
        page = batch.page_table[slot, earlier // PAGE_TOKENS]
        cache[page, 0, earlier % PAGE_TOKENS] = draw(len(earlier), width, dtype=dtype)
    return cache


def with_whole_keys(inputs, batch, cache, count, interleaved):
    """In float64, with rotation as a product of complex numbers. It also returns the new rows."""
    queries, compressed, norm, up, rotation = inputs
    (_, heads, width), rank = queries.shape, len(norm)
    plain, turns = width - rotation.shape[1], torch.complex(*rotation.double().chunk(2, dim=1))

    def turned(x, position):
        pair = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
        x = torch.complex(*pair) * turns[position]
        return torch.cat([x.real, x.imag], dim=-1)

    cache, out = cache.double(), []
    for token in range(count):
        position, row = int(batch.positions[token]), compressed[token].double()
        latent = torch.nn.functional.rms_norm(row[:rank], (rank,), norm.double(), EPS)
        cache.flatten(0, 2)[batch.rows[token]] = torch.cat([latent, turned(row[rank:], position)])
        rows = cache[batch.page_table[batch.slots[token]]].flatten(0, 2)[: position + 1]
        whole = (rows[:, :rank] @ up.weight.double().T).unflatten(1, (heads, -1))
        query = queries[token].double()
        scores = (whole[..., :plain] * query[:, :plain]).sum(-1)
        scores += rows[:, rank:] @ turned(query[:, plain:], position).T
        out.append(
            ((scores * width**-0.5).softmax(0)[..., None] * whole[..., plain:]).sum(0).flatten()
        )
    return torch.stack(out).float(), cache.flatten(0, 2)[batch.rows[:count]].float()


@pytest.mark.parametrize("dtype", [*DTYPES, pytest.param(torch.float32, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kernels", [tuned, reference], ids=["tuned", "reference"])
@pytest.mark.parametrize(
    ("sizes", "decodes", "chunks", "size", "interleaved"),
    [
        (SMALL, [70, 0], [], 3, True),
        ((2, 300, 70, 6, 9), [255], [], 1, True),
        (SMALL, [33], [(20, 14), (0, 2)], 19, False),
        pytest.param((35, 70, 65, 2, 3), [40], [(31, 2)], 3, True, marks=pytest.mark.slow),
        pytest.param(SMALL, [*range(66)], [(5, 131)], 200, True, marks=pytest.mark.slow),
        *(pytest.param(GLM, [at], [], 1, True, marks=GPU) for at in (0, 255, 256, 1535, 2047)),
        pytest.param(GLM, [4500], [], 1, True, marks=GPU),
        pytest.param(GLM, [*range(0, 700, 10)], [(900, 300), (0, 5)], 384, True, marks=GPU),
        pytest.param(DEEPSEEK, [1000, 17, 300], [(0, 130)], 192, True, marks=GPU),
    ],
)
def test_absorbed_attention(kernels, dtype, sizes, decodes, chunks, size, interleaved):
    (batch, pages), inputs = batch_of(decodes, chunks, size), inputs_of(sizes, size, dtype)
    count = len(decodes) + sum(length for _, length in chunks)
    cache = cache_for(batch, pages, count, sizes[1] + sizes[3], dtype)
    expected, rows = with_whole_keys(inputs, batch, cache, count, interleaved)
    options = {"eps": EPS, "scale": (sizes[2] + sizes[3]) ** -0.5, "interleaved": interleaved}
    found = kernels.attend_latents(*inputs, batch, cache, **options)
    assert found.dtype == dtype
    for ours, theirs in (cache.flatten(0, 2)[batch.rows[:count]], rows), (found[:count], expected):
        if dtype == torch.float32:
            assert (ours - theirs).norm() < 1e-6 * theirs.norm()
        else:
            assert_near(ours, theirs, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("sizes", "position", "count"), [(SMALL, 55, 20), pytest.param(GLM, 900, 300, marks=GPU)]
)
def test_under_exact_one_head_s_decode_has_the_bits_of_all_heads_prefill(
    dtype, sizes, position, count
):
    (batch, pages), inputs = batch_of([], [(position, count)]), inputs_of(sizes, count, dtype)
    (queries, compressed, norm, up, rotation), heads = inputs, sizes[0]
    cache = cache_for(batch, pages, count, sizes[1] + sizes[3], dtype)
    last_head = matrix_of(up.shape[0] // heads, sizes[1], dtype)
    last_head.weight.copy_(up.weight[-last_head.shape[0] :])
    up.exact = last_head.exact = True
    options = {"eps": EPS, "scale": (sizes[2] + sizes[3]) ** -0.5, "interleaved": True}
    prefilled = tuned.attend_latents(*inputs, batch, cache, **options).unflatten(1, (heads, -1))
    for token in (0, 8, 9, count - 1):
        own, decode = slice(token, token + 1), batch_of([position + token])[0]
        decode = replace(decode, page_table=batch.page_table, rows=batch.rows[own].clone())
        arguments = queries[own, -1:].clone(), compressed[own].clone(), norm, last_head, rotation
        found = tuned.attend_latents(*arguments, decode, cache, **options)
        assert torch.equal(found[0], prefilled[token, -1])


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "kib"), CARDS)
def test_the_kernels_fit_the_card(capability, kib):
    cases = ["1,1,bfloat16", "3,128,exact", "1,8,float32", "3,1,float32"]
    launches = compiled(capability, kib, [f"glm-4.7-flash,{case}" for case in cases])
    own = {"_absorb_and_cache", "_by_head", "_attend_latents", "_join_latents"}
    assert own | {"_best_experts_by_sigmoid"} <= {kernel["name"] for kernel in launches}
    for kernel in launches:
        assert kernel["shared"] <= kib * 1024, kernel
        if kernel["name"] in own:
            assert kernel["early"] == kernel["waits"] == (capability == 90), kernel
            assert not kernel["overlaps"], kernel
