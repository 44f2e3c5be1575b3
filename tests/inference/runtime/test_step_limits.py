"""A card with little memory beside the weights takes smaller steps, and gives the same answers."""

from unittest import mock

import pytest
import torch
from checkpoints import write_checkpoint
from draft_traffic import SAMPLINGS, answers
from on_rank import engine_of

from graphfence.distributed.group import Group
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.seeded.weights import seeded_spec
from graphfence.inference.kernels.reference import reference
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.buffers import SIZES, Buffers
from graphfence.inference.runtime.memory import limits_within, working_bytes
from graphfence.inference.runtime.runner import Runner
from graphfence.inference.scheduling.limits import STEP_LIMITS, StepLimits
from graphfence.inference.scheduling.request import Request, Sampling
from graphfence.inference.workers import local

GIB = 1 << 30


def unloaded(model):
    return Decoder(seeded_spec(model), Group(), reference, torch.device("meta"), torch.bfloat16)


def limited_to(limits):
    return mock.patch.object(local, "affordable_limits", lambda *_: limits)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    write_checkpoint(folder, "llama")
    return open_checkpoint(str(folder))


@pytest.mark.parametrize(("model", "free"), [("8b", 63), ("30b-a3b", 21), ("gpt-oss-20b", 65)])
def test_an_80_gb_card_takes_full_steps(model, free):
    assert limits_within(unloaded(f"random:{model}"), free * GIB) == (512, 2048)


def test_gpt_oss_leaves_a_gibibyte_of_a_16_gb_card_to_the_cache():
    decoder, free = unloaded("random:gpt-oss-20b"), int(15.5 * GIB - 13.8e9)
    assert working_bytes(decoder, STEP_LIMITS[0]) > free
    assert working_bytes(decoder, limits_within(decoder, free)) < free - GIB


def test_padding_never_passes_a_limit():
    assert {number for limits in STEP_LIMITS for number in limits} <= set(SIZES)


@pytest.mark.parametrize("options", [{}, {"draft": "ngram"}], ids=["plain", "draft"])
def test_smaller_steps_give_the_same_tokens(checkpoint, options, caplog):
    requests = [
        (Request(tuple(range(n, 30 + n)), 6, Sampling(seed=n, **SAMPLINGS[n % 5])), 0)
        for n in range(11)
    ]
    expected, _ = answers(checkpoint, requests)
    with (
        limited_to(StepLimits(slots=8, tokens=128)),
        mock.patch.object(Runner, "launch", autospec=True, side_effect=Runner.launch) as launch,
    ):
        found, _ = answers(checkpoint, requests, options, like_a_gpu=True)
    assert [each.token_ids for each in found] == [each.token_ids for each in expected]
    plans = [call.args[1] for call in launch.call_args_list]
    assert max(slot for plan in plans for slot in plan.decodes) == 8
    assert max(sum(len(chunk.tokens) for chunk in plan.chunks) for plan in plans) == 128
    assert any(plan.drafts for plan in plans) == bool(options)
    assert "at most 8 requests run at once, in steps of 128 tokens" in caplog.text


def test_warming_up_runs_nothing_larger_than_the_limits(checkpoint):
    with (
        limited_to(StepLimits(slots=8, tokens=128)),
        mock.patch.object(Buffers, "pads", True),
        mock.patch.object(Runner, "_calls", autospec=True, return_value={}) as calls,
        engine_of(checkpoint, cache_tokens=64) as engine,
    ):
        engine.warm_up()
    sizes, _, rows = zip(*(call.args[1:4] for call in calls.call_args_list), strict=True)
    assert (max(sizes), max(rows)) == (128, 8)
