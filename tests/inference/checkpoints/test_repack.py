"""`--weights`: near the 16-bit values, the same in every shard, and never whole in 16 bits."""

from dataclasses import replace

import pytest
import torch
from checkpoints import SMOL, against_transformers, relative_error, write_checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

from graphfence.distributed.group import Group
from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.kernels.linear.linear import Linear
from graphfence.inference.runtime.build import load_decoder
from graphfence.inference.runtime.job import alone
from graphfence.inference.runtime.memory import require_memory
from graphfence.inference.runtime.options import resolve_options

# What rounding uniform values to so many steps costs. fp8 has 8 steps in each power of two.
ERRORS = {"fp8": 0.03, "int8": 1.05 / 254, "int4": 1.05 / 15, "lossless": 0}


def load(model, weights=None, group=None, dtype="bfloat16", **changes):
    options = resolve_options("eager", "cpu", dtype)
    found = find_weights(open_checkpoint(str(model), weights=weights))
    found = replace(found, spec=replace(found.spec, **changes))
    return load_decoder(found, options, replace(alone(options), group=group or Group()))


def matrices(decoder):
    return {name: each for name, each in decoder.named_modules() if isinstance(each, Linear)}


@pytest.mark.parametrize("weights", ERRORS)
def test_every_shard_has_the_whole_matrix_s_values_which_are_near_the_stored_ones(weights):
    plain, whole = (
        matrices(load("random:micro", each, dtype="float32")) for each in (None, weights)
    )
    for name, matrix in whole.items():
        code = "int8" if "layers" not in name and weights != "lossless" else weights
        assert matrix.format.code == code
        assert relative_error(matrix.dense(), plain[name].weight) <= ERRORS[code]
    for ranks in (3, 7):
        shards = [load("random:micro", weights, Group(r, ranks), "float32") for r in range(ranks)]
        for name, axis in (("layers.1.mlp.down", 1), ("layers.0.attention.out", 1), ("head", 0)):
            joined = torch.cat([matrices(shard)[name].dense() for shard in shards], axis)
            assert torch.equal(joined, whole[name].dense())


@pytest.mark.parametrize("weights", ERRORS)
def test_the_bytes_that_are_counted_are_those_that_are_held(weights):
    decoder = load("random:micro", weights, Group(1, 3))
    held = {name: sum(t.nbytes for t in m.operands[0]) for name, m in matrices(decoder).items()}
    found = find_weights(open_checkpoint("random:micro", weights=weights))
    assert found.bytes_held(decoder.shard, torch.bfloat16) == sum(held.values())
    read = sum(held.values()) - held["embedding"]
    assert found.bytes_per_step(decoder.shard, torch.bfloat16) == read


@pytest.mark.parametrize("layers", [2, pytest.param(30, marks=pytest.mark.slow)])
def test_trained_weights_come_back_with_their_bits(layers, caplog):
    some = open_checkpoint(SMOL).spec.layers[:layers]
    plain, narrow = (matrices(load(SMOL, each, layers=some)) for each in (None, "lossless"))
    for name, matrix in narrow.items():
        assert torch.equal(matrix.dense().view(torch.int16), plain[name].weight.view(torch.int16))
    assert narrow["embedding"].outliers.any()
    size = sum(tensor.nbytes for matrix in narrow.values() for tensor in matrix.operands[0])
    assert 8 * size / sum(matrix.weight.numel() for matrix in plain.values()) < 12.7


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_what_lossless_cannot_hold_stays_as_it_was(dtype, tmp_path, caplog):
    model = write_checkpoint(tmp_path, "llama", intermediate_size=600)
    first, second = (layer.mlp for layer in model.model.layers)
    first.down_proj.weight.data[70, ::2] *= 2.0**-40
    second.down_proj.weight.data[70, :20] *= 2.0**-40
    second.up_proj.weight.data[5, 5] = 1 + 2.0**-12
    model.save_pretrained(tmp_path)
    plain, narrow = (matrices(load(tmp_path, each, dtype=dtype)) for each in (None, "lossless"))
    assert all(torch.equal(matrix.dense(), plain[name].weight) for name, matrix in narrow.items())
    stayed = ["layers.0.mlp.down"] + ["layers.1.mlp.gate_up"] * (dtype == "float32")
    assert [name for name, matrix in narrow.items() if matrix.format is None] == stayed
    assert f"leaves {len(stayed)} of the matrices as they were" in caplog.text
    assert narrow["layers.1.mlp.down"].format.outliers == 32


@pytest.mark.parametrize("weights", ERRORS)
def test_no_matrix_is_ever_whole_in_16_bits(weights):
    class Largest(TorchDispatchMode):
        bytes = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if torch.is_tensor(result) and not result.is_meta and result.dtype != torch.uint8:
                self.bytes = max(self.bytes, result.nbytes)
            return result

    layer = open_checkpoint("random:micro").spec.layers[0]
    layer = replace(layer, feed_forwards=(replace(layer.feed_forwards[0], intermediate_size=8192),))
    with Largest() as largest:
        load("random:micro", weights, layers=(layer,))
    assert 0 < largest.bytes < 2 * 8192 * 256


@pytest.mark.parametrize("weights", ERRORS)
def test_experts_are_narrow_and_their_router_is_not(weights, tmp_path):
    write_checkpoint(tmp_path, "gpt_oss", intermediate_size=150)
    plain, whole = (matrices(load(tmp_path, each, dtype="float32")) for each in (None, weights))
    assert [name for name in whole if not whole[name].format] == [
        f"layers.{i}.experts.router" for i in "01"
    ]
    name = "layers.1.experts.down"
    # Normal values reach twice as far as uniform ones of their size.
    assert relative_error(whole[name].dense(), plain[name].weight) <= 2 * ERRORS[weights]
    shards = [matrices(load(tmp_path, weights, Group(rank, 3), "float32")) for rank in range(3)]
    assert torch.equal(torch.cat([each[name].dense() for each in shards], 1), whole[name].dense())


def test_parity_compares_only_lossless_weights_with_transformers(tmp_path):
    write_checkpoint(tmp_path, "llama")
    lossless, rounded = (against_transformers(tmp_path, weights=w) for w in ("lossless", "int8"))
    assert lossless.runs and all(run.agrees for run in lossless.runs)
    assert not rounded.runs and "as they were before --weights int8" in rounded.notes[0]


def test_70b_fits_one_card_in_int4_and_not_in_16_bits(monkeypatch):
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 10**7, "SC_PAGE_SIZE": 4000}.get)
    like = 1, torch.device("cpu"), torch.bfloat16
    require_memory(find_weights(open_checkpoint("random:70b", weights="int4")), *like)
    with pytest.raises(InputError, match=r"needs 70\.6 GB"):
        require_memory(find_weights(open_checkpoint("random:70b", weights="fp8")), *like)
