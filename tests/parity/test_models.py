"""The comparison of our decoder's modes with one rank, with faults planted in it."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checkpoints import write_checkpoint
from rank_pool import on_ranks

from graphfence.compat.collectives import functional
from graphfence.distributed.group import Group
from graphfence.errors import GraphfenceError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.pretrained import Origin
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.kernels.reference import reference
from graphfence.inference.runtime.options import resolve_options
from graphfence.parity import decoder_subject, models
from graphfence.parity.experiment import Experiment
from graphfence.parity.one_rank import run_one_rank
from graphfence.parity.text import render


def wrong_weight_in_layer_1():
    stock = models.load_decoder

    def load(*args):
        decoder = stock(*args)
        if dist.get_rank() == 1:
            decoder.layers[1].mlp.down.weight.mul_(2)
        return decoder

    return mock.patch.object(models, "load_decoder", load)


def one_bit_off():
    load = models.load_decoder

    def nudged(*arguments):
        decoder = load(*arguments)
        decoder.norm.data = decoder.norm.nextafter(torch.tensor(9.0))
        return decoder

    return mock.patch.object(models, "load_decoder", nudged)


def read_before_the_wait():
    def early(group, x):
        if group.name is None:
            return x
        # What an early read gets when it beats Gloo's thread, which on a busy host it may not.
        read = x.clone()
        functional.wait_tensor(functional.all_reduce(x, "sum", group.name))
        return read

    return mock.patch.object(Group, "sum_", early)


def worst_token_chosen():
    stock = reference.advance

    def advance(candidates, *state):
        sign = torch.tensor([-1.0, 1.0])
        stock(candidates * sign, *state)

    return mock.patch.object(reference, "advance", advance)


def no_capture():
    stock = decoder_subject.make_runner

    def make(decoder, mode, **options):
        if mode == "reduce-overhead":
            raise GraphfenceError("reduce-overhead did not capture a CUDA graph")
        return stock(decoder, "eager", **options)

    return mock.patch.object(decoder_subject, "make_runner", make)


def compare(fault, modes, dtype, exact, cache):
    weights = find_weights(open_checkpoint("random:micro", kv_cache_dtype=cache))
    unrounded = find_weights(open_checkpoint("random:micro")) if cache == "fp8" else None
    options = resolve_options("eager", "cpu", dtype, exact=exact)
    experiment = Experiment(weights, options, modes, None, unrounded)
    with globals()[fault]() if fault else nullcontext():
        return models.compare_modes(experiment)


def outcome_of(fault=None, modes=("eager",), dtype="float32", exact=False, cache="auto"):
    first, second = on_ranks(compare, fault and fault.__name__, modes, dtype, exact, cache)
    assert first == second
    return first


def test_eager_and_compile_agree_with_one_rank_in_every_call():
    outcome = outcome_of(modes=("eager", "compile"))
    assert outcome.verdict == "agree"
    assert [(run.mode, run.step, run.call) for run in outcome.runs] == [
        (mode, step, call)
        for mode in ("eager", "compile")
        for step in ("prefill", "decode")
        for call in ("warm-up", "record", "replay")
    ]
    assert all(0 < run.relative_error < 1e-5 for run in outcome.runs)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_weight_repeats_and_its_layer_is_named(dtype):
    assert outcome_of(dtype=dtype).verdict == "agree"
    runs = outcome_of(wrong_weight_in_layer_1, dtype=dtype).runs
    assert {(run.agrees, run.varies, run.first_divergence) for run in runs} == {
        (False, False, "layers.1")
    }


def test_the_tolerance_of_an_fp8_cache_does_not_hide_a_wrong_weight():
    assert outcome_of(cache="fp8").verdict == "agree"
    assert outcome_of(wrong_weight_in_layer_1, cache="fp8").verdict == "disagree"


def test_exact_allows_no_difference():
    runs = outcome_of(exact=True).runs
    assert all(run.agrees for run in runs)
    assert {run.mode for run in runs if 0 < run.relative_error < 1e-5} == {"reference"}
    assert {(run.relative_error, run.tolerance) for run in runs if run.ranks == 2} == {(0, 0)}
    assert outcome_of(one_bit_off).verdict == "agree"
    assert outcome_of(one_bit_off, exact=True).verdict == "disagree"


def test_a_read_before_its_wait_shows_in_every_call():
    runs = outcome_of(read_before_the_wait).runs
    assert {(run.agrees, run.first_divergence) for run in runs} == {(False, "embedding")}


def test_a_wrong_choice_of_token_is_seen():
    runs = outcome_of(worst_token_chosen).runs
    assert {run.first_divergence for run in runs} == {"the chosen token's logit"}


def test_a_mode_that_does_not_capture_is_no_pass():
    outcome = outcome_of(no_capture, ("reduce-overhead", "graph"))
    assert (outcome.verdict, outcome.exit_code) == ("incomplete", 3)
    assert render(outcome).splitlines()[1:3] == [
        "graph             NOT CAPTURED",
        "reduce-overhead   not run: not captured",
    ]


def test_transformers_confirms_the_reference_and_can_refute_it(tmp_path):
    write_checkpoint(tmp_path, "qwen2")
    weights, cpu = find_weights(open_checkpoint(str(tmp_path))), torch.device("cpu")
    origin = Origin(str(tmp_path))
    assert run_one_rank(weights, cpu, torch.bfloat16, origin).outcome.verdict == "agree"
    layers = tuple(
        replace(layer, mixer=replace(layer.mixer, window=0)) for layer in weights.spec.layers
    )
    no_window = replace(weights, spec=replace(weights.spec, layers=layers))
    assert run_one_rank(no_window, cpu, torch.bfloat16, origin).outcome.verdict == "disagree"
