"""`update_weights` gives the model that a new `LLM` would load, or one that does not answer."""

import threading
import weakref

import pytest
import torch
from checkpoints import ALL_FAMILIES, write_checkpoint
from safetensors.torch import load_file, save_file
from trainers import PROMPT, answers, fresh_answers, mostly_slow, train
from wrappers import WRAPPERS, write_wrapped

from graphfence import LLM, InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.updates.tensors import needed_shapes
from graphfence.inference.engine import training

EXACT = {"device": "cpu", "exact": True, "dtype": "bfloat16"}
NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def model(tmp_path):
    """A model with tied weights, whose first values are in `tmp_path`."""
    return write_checkpoint(tmp_path, "qwen2")


def addresses(llm):
    return [each.data_ptr() for each in llm._engine._workers._runner.decoder.parameters()]


def assert_two_updates(model, folder, ranks, own=None, **options):
    with LLM(folder, ranks, **options, **(own or {})) as llm:
        before = answers(llm)
        for seed, given in enumerate((dict, lambda tensors: reversed(tensors.items()))):
            llm.update_weights(given(train(model, seed).state_dict()))
            found = answers(llm)
            assert found == fresh_answers(model, folder / str(seed), **options)
            assert found[0] != before[0]
            before = found


@pytest.mark.parametrize("family", mostly_slow(ALL_FAMILIES, ["deepseek_v3", "qwen3_next"]))
@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_each_family_has_the_bits_of_a_new_llm_after_each_update(family, ranks, tmp_path):
    assert_two_updates(write_checkpoint(tmp_path, family), tmp_path, ranks, **EXACT)


@pytest.mark.parametrize("wrapper", mostly_slow(WRAPPERS, ["qwen3_vl_moe"]))
def test_a_multimodal_model_gives_its_text_model(wrapper, tmp_path):
    assert_two_updates(write_wrapped(tmp_path, wrapper), tmp_path, 1, device="cpu")


@pytest.mark.parametrize("family", mostly_slow(["gpt_oss", "qwen2", "qwen3_next"], ["qwen2"]))
@pytest.mark.parametrize("weights", ["fp8", "int8", "int4", "lossless"])
def test_quantized_weights_are_packed_again(weights, family, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_BLOCK_ELEMENTS", 1000)
    assert_two_updates(write_checkpoint(tmp_path, family), tmp_path, 1, weights=weights, **EXACT)


def test_spawned_ranks_take_blocks_of_fused_experts(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_BLOCK_ELEMENTS", 1000)
    assert_two_updates(write_checkpoint(tmp_path, "gpt_oss"), tmp_path, 2, weights="int4", **EXACT)


@pytest.mark.slow
def test_compiled_code_is_not_compiled_again(model, tmp_path):
    with LLM(tmp_path, mode="compile", **EXACT) as llm:
        answers(llm), answers(llm)
        for seed in (0, 1):
            llm.update_weights(train(model, seed).state_dict())
            with torch.compiler.set_stance("fail_on_recompile"):
                found = answers(llm)
            assert found == fresh_answers(model, tmp_path / "new", **EXACT)


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("mode", ["eager", "compile", "reduce-overhead", "graph"])
def test_every_mode_on_a_gpu(model, tmp_path, mode, ranks):
    assert_two_updates(model, tmp_path, ranks, {"mode": mode}, **EXACT | {"device": "cuda"})


@pytest.mark.gpu
def test_no_graph_is_recorded_again_and_tensors_may_be_on_the_gpu(model, tmp_path):
    options = EXACT | {"device": "cuda"}
    with LLM(tmp_path, mode="graph", **options) as llm:
        answers(llm), answers(llm)
        graphs = dict(llm._engine._workers._runner.mode._graphs)
        with torch.cuda.stream(torch.cuda.Stream()):
            llm.update_weights((k, v.cuda()) for k, v in train(model, 0).state_dict().items())
        assert answers(llm) == fresh_answers(model, tmp_path / "new", **options)
        assert graphs and graphs.items() <= llm._engine._workers._runner.mode._graphs.items()


@pytest.mark.parametrize("weights", [None, "int4"])
def test_no_parameter_moves(model, tmp_path, weights):
    with LLM(tmp_path, weights=weights, **EXACT) as llm:
        before, runner = addresses(llm), llm._engine._workers._runner
        llm.update_weights(train(model, 0).state_dict())
        assert addresses(llm) == before and llm._engine._workers._runner is runner


@pytest.mark.parametrize("mode", ["eager", pytest.param("compile", marks=pytest.mark.slow)])
def test_a_lossless_matrix_gets_more_room_or_is_unpacked(model, tmp_path, caplog, mode):
    options = {"weights": "lossless", "cache_tokens": 256, **EXACT}
    with LLM(tmp_path, mode=mode, **options) as llm:
        answers(llm)
        mlp = llm._engine._workers._runner.decoder.layers[1].mlp
        for outliers, room in ((7, 8), (30, None)):
            model.state_dict()[UP][50, :outliers] = 1e-20
            llm.update_weights(model.state_dict())
            assert (mlp.gate_up.format and mlp.gate_up.format.outliers) == room
            assert ("leaves 1 of the matrices" in caplog.text) == (room is None)
            assert answers(llm) == fresh_answers(model, tmp_path / "new", **options)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_may_be_separate_as_in_a_checkpoint(family, tmp_path):
    model = write_checkpoint(tmp_path, family)
    expected = fresh_answers(train(model, 0), tmp_path / "new", **EXACT)
    tensors = load_file(tmp_path / "new" / "model.safetensors")
    assert any(".experts.3." in name for name in tensors)
    with LLM(tmp_path, **EXACT) as llm:
        llm.update_weights(tensors)
        assert answers(llm) == expected


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.float8_e4m3fn])
def test_any_float_dtype_and_either_name_of_a_tied_matrix(model, tmp_path, dtype):
    with LLM(tmp_path, **EXACT) as llm:
        for seed, name in enumerate(("lm_head.weight", "model.embed_tokens.weight")):
            tensors = {k: v.to(dtype) for k, v in train(model, seed).state_dict().items()}
            model.load_state_dict(tensors)
            del tensors[name]
            with torch.inference_mode():
                llm.update_weights(tensors)
            assert answers(llm) == fresh_answers(model, tmp_path / "new", **EXACT)


def test_an_iterable_is_held_one_tensor_at_a_time(model, tmp_path):
    def copies():
        for name, parameter in train(model, 0).named_parameters():
            reference = weakref.ref((box := [parameter.clone()])[0].untyped_storage())
            yield name, box.pop()
            assert reference() is None, name

    with LLM(tmp_path, **EXACT) as llm:
        llm.update_weights(copies())
        assert answers(llm) == fresh_answers(model, tmp_path / "new", **EXACT)


MISTAKES = {
    "has no tensor module.model.norm.weight": {f"module.{NORM}": torch.ones(72)},
    r"up_proj.weight is \[72, 101\], but this model needs \[101, 72\]": {UP: torch.ones(72, 101)},
    f"lacks {NORM}": {NORM: None},
    f"{NORM} is torch.int64": {NORM: torch.ones(72).long()},
    f"{NORM} is a meta": {NORM: torch.ones(72, device="meta")},
    f"{NORM} is a list": {NORM: [1.0] * 72},
    "lm_head.weight differs": {"lm_head.weight": torch.ones(131, 72)},
    f"gives {NORM} a second time": {"model.language_model.norm.weight": torch.ones(72)},
}


def test_a_bad_mapping_changes_nothing_and_a_bad_iterable_stops_the_model(model, tmp_path):
    with LLM(tmp_path, **EXACT) as llm:
        before, good = answers(llm), {k: v.clone() for k, v in model.state_dict().items()}
        for words, changes in MISTAKES.items():
            bad = {
                k: v for k, v in (train(model, 0).state_dict() | changes).items() if v is not None
            }
            with pytest.raises(InputError, match=words):
                llm.update_weights(bad)
            assert answers(llm) == before
            with pytest.raises(InputError, match=words):
                llm.update_weights(bad.items())
            with pytest.raises(InputError, match="once an update succeeds"):
                llm.generate(PROMPT)
            llm.update_weights(good)
            assert answers(llm) == before
        for wrong in (model, None, "folder", model.parameters(), []):
            with pytest.raises(InputError, match=r"state_dict\(\)"):
                llm.update_weights(wrong)
        assert answers(llm) == before


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_the_trainers_own_error_stops_the_model_even_across_a_sleep(model, tmp_path, error):
    def failing():
        yield from list(train(model, 0).state_dict().items())[:5]
        raise error

    with LLM(tmp_path, **EXACT) as llm:
        with pytest.raises(error):
            llm.update_weights(failing())
        llm.sleep(), llm.wake()
        for call in (llm.generate, llm.logits, lambda prompt: llm.score(prompt, [1])):
            with pytest.raises(InputError, match="once an update succeeds"):
                call(PROMPT)
        llm.update_weights(model.state_dict())
        assert answers(llm) == fresh_answers(model, tmp_path / "new", **EXACT)
        assert llm._engine.statistics().prompt_tokens == 2 * len(PROMPT)


@pytest.mark.parametrize("family", mostly_slow(ALL_FAMILIES, ["qwen2", "qwen3_5_text"]))
def test_the_cache_keeps_nothing_of_weights_that_diverged(family, tmp_path):
    model = write_checkpoint(tmp_path, family)
    with LLM(tmp_path, device="cpu") as llm:
        before = answers(llm)
        llm.update_weights({k: v * torch.nan for k, v in model.state_dict().items()})
        with pytest.raises(InputError, match="not finite"):
            llm.generate([PROMPT * 2] * 3)
        llm.update_weights(model.state_dict())
        assert answers(llm) == before


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text"], ids=["pages", "snapshots"])
def test_an_update_or_a_sleep_empties_the_prefix_cache(family, tmp_path):
    model = write_checkpoint(tmp_path, family)

    def reused():
        before = llm._engine.statistics().cached_tokens
        llm.generate(PROMPT, max_new_tokens=1)
        return llm._engine.statistics().cached_tokens > before

    with LLM(tmp_path, device="cpu") as llm:
        assert [reused(), reused()] == [False, True]
        llm.update_weights(model.state_dict())
        assert [reused(), reused()] == [False, True]
        llm.sleep(), llm.wake()
        assert [reused(), reused()] == [False, True]


def test_a_running_request_keeps_the_old_weights_and_a_later_one_waits_for_the_new():
    settings = {"max_new_tokens": 30, "temperature": 1, "seed": 0}
    shapes, later = needed_shapes(open_checkpoint("random:micro").spec), []

    def tensors():
        for number, (name, shape) in enumerate(shapes.items()):
            yield name, torch.randn(shape, generator=torch.Generator().manual_seed(number))
            if number == 3:
                with pytest.raises(InputError, match="inside update_weights"):
                    llm.generate("a")
                thread.start()
                while len(llm._engine._submitted) < 1:
                    thread.join(0.01)

    with LLM("random:micro", device="cpu") as llm:
        thread = threading.Thread(target=lambda: later.append(llm.generate("a", **settings).text))
        old, stream = llm.generate("a", **settings).text, llm.stream("a", **settings)
        start = next(stream)
        llm.update_weights(tensors())
        thread.join()
        assert start + "".join(stream) == old
        assert later == [llm.generate("a", **settings).text] != [old]


def test_values_that_were_calibrated_on_the_old_weights_are_refused(model, tmp_path, request):
    with LLM(request.path.parent.parent / "checkpoints/recorded/awq", device="cpu") as llm:
        with pytest.raises(InputError, match="quantized checkpoint"):
            llm.update_weights({})
        assert llm.generate([1], max_new_tokens=1).token_ids
    assert_two_updates(model, tmp_path, 1, kv_cache_dtype="fp8", **EXACT)
    file, scale = tmp_path / "model.safetensors", "model.layers.0.self_attn.k_scale"
    save_file(load_file(file) | {scale: torch.tensor(0.5)}, file)
    with (
        LLM(tmp_path, kv_cache_dtype="fp8", **EXACT) as llm,
        pytest.raises(InputError, match="scales for an fp8 cache"),
    ):
        llm.update_weights(model.state_dict())
