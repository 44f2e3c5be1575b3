"""`update_weights` and `sleep` when every rank runs the same script, as under torchrun."""

import pytest
import torch
import torch.distributed as dist
from checker.runs.judging import assert_judged, report_of
from checkpoints import write_checkpoint
from rank_pool import on_ranks
from safetensors.torch import load_file
from trainers import PROMPT, answers, fresh_answers, train

from graphfence import LLM, GraphfenceError, InputError
from graphfence.inference.runtime.runner import Runner

EXACT = {"device": "cpu", "exact": True, "dtype": "bfloat16"}
NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with tied weights and fused experts, and the answers for its subfolder `new`."""
    folder = tmp_path_factory.mktemp("model")
    model = write_checkpoint(folder, "qwen3_moe", tie_word_embeddings=True)
    return folder, fresh_answers(train(model, 0), folder / "new", **EXACT)


def sharded_model(folder, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def update_from_fsdp2(folder, ranks):
    model, found = sharded_model(folder / "new", "cpu"), []
    for tensors in (model.state_dict(), model.named_parameters()):
        with LLM(folder, ranks, **EXACT) as llm:
            answers(llm)
            llm.update_weights(tensors)
            llm.sleep(), llm.wake()
            found.append(answers(llm))
    return found


@pytest.mark.parametrize(
    "ranks",
    [None, pytest.param(1, marks=pytest.mark.slow)],
    ids=["one model", "a replica on each rank"],
)
def test_fsdp2s_tensors_are_gathered(saved, ranks):
    folder, expected = saved
    assert on_ranks(update_from_fsdp2, folder, ranks) == [[expected] * 2] * 2


def mistakes_on_rank_1(folder):
    on_1, good = dist.get_rank() == 1, load_file(folder / "new" / "model.safetensors")
    sharded = sharded_model(folder / "new", "cpu").state_dict()

    def failing():
        for number, pair in enumerate(sharded.items()):
            if on_1 and number == 7:
                raise OSError("the disk is full")
            yield pair

    with LLM(folder, **EXACT) as llm:
        before = answers(llm)
        for tensors, words in (
            ({} if on_1 else good, "lacks"),
            (good | {NORM: good[NORM] + on_1}, "different tensors"),
            (dict(reversed(sharded.items())) if on_1 else sharded, "different tensors"),
            (None if on_1 else good.items(), "NoneType"),
        ):
            with pytest.raises(InputError, match=words):
                llm.update_weights(tensors)
            assert answers(llm) == before
        with pytest.raises(InputError, match="same calls"):
            llm.generate(PROMPT) if on_1 else llm.update_weights(good)
        with pytest.raises(InputError, match="same calls"):
            llm.sleep() if on_1 else llm.update_weights(good)
        assert answers(llm) == before
        with pytest.raises(OSError if on_1 else InputError, match="the disk is full"):
            llm.update_weights(failing())
        with pytest.raises(InputError, match="once an update succeeds"):
            llm.generate(PROMPT)
        llm.update_weights(good)
        return answers(llm)


def test_a_mistake_on_one_rank_fails_on_all_and_leaves_none_waiting(saved):
    folder, expected = saved
    assert on_ranks(mistakes_on_rank_1, folder) == [expected] * 2


def out_of_memory(*_, **__):
    raise torch.OutOfMemoryError


def no_room_on_rank_1():
    with LLM("random:micro", device="cpu") as llm, pytest.MonkeyPatch.context() as patch:
        text = llm.generate("a", max_new_tokens=40).text
        start = next(stream := llm.stream("a", max_new_tokens=40))
        llm.sleep()
        if dist.get_rank() == 1:
            patch.setattr(Runner, "__init__", out_of_memory)
        with pytest.raises(GraphfenceError, match="still asleep"):
            llm.wake()
        patch.undo()
        llm.wake()
        return text == start + "".join(stream) == llm.generate("a", max_new_tokens=40).text


@pytest.mark.slow
def test_all_ranks_sleep_on_if_one_has_no_room():
    assert on_ranks(no_room_on_rank_1) == [True, True]


def checked_loop(folder, device, mode, collectives):
    model = sharded_model(folder / "new", device)

    def program():
        options = EXACT | {"device": device, "mode": mode, "collectives": collectives}
        with LLM(folder, **options) as llm:
            answers(llm), answers(llm)
            llm.update_weights(model.state_dict())
            updated = answers(llm)
            llm.sleep(), llm.wake()
            assert answers(llm) == answers(llm) == updated

    return report_of(program, device=device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "mode", "collectives"),
    [
        ("cpu", "eager", "auto"),
        *(
            pytest.param("cuda", mode, collectives, marks=pytest.mark.gpu)
            for mode in ("eager", "compile", "reduce-overhead", "graph")
            for collectives in ("nccl", "symmetric")
        ),
    ],
)
def test_the_checker_finds_nothing_across_an_update_and_a_sleep(saved, device, mode, collectives):
    for report in on_ranks(checked_loop, saved[0], device, mode, collectives, device=device):
        assert_judged(report, ())
        assert report.coverage.collectives > 100
