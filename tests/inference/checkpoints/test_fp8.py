"""fp8 activations against compressed-tensors, and an fp8 cache against transformers."""

import pytest
import torch
from checkpoints import logits_of, write_checkpoint
from inference.checkpoints.test_quantized import FP8, PROMPT, ROWS, assert_gives
from quantizers import SIZES, write_block_fp8, write_compressed
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DynamicCache

from graphfence import LLM, InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.jsonl.stamps import run_stamp
from graphfence.inference.runtime.options import resolve_options

BY_TOKEN = FP8 | {"dynamic": True, "strategy": "token"}
BY_GROUP = FP8 | {"dynamic": True, "strategy": "group", "group_size": 128}
BLOCKS = FP8 | {"strategy": "block", "block_structure": [128, 128]}


@pytest.mark.parametrize(("weights", "inputs"), [(FP8 | ROWS, BY_TOKEN), (BLOCKS, BY_GROUP)])
def test_a_checkpoint_s_activations_are_its_library_s_at_any_rank_count(weights, inputs, tmp_path):
    asking, plain = tmp_path / "asking", tmp_path / "plain"
    write_compressed(asking, [{"weights": weights, "input_activations": inputs}])
    rounding = AutoModelForCausalLM.from_pretrained(asking, dtype=torch.float32)
    full = write_compressed(plain, [{"weights": weights}])
    assert (logits_of(rounding, PROMPT) - logits_of(full, PROMPT)).abs().max() > 0.01
    assert_gives(asking, logits_of(rounding, PROMPT))
    assert_gives(asking, logits_of(full, PROMPT), activations="full")
    assert_gives(plain, logits_of(rounding, PROMPT), activations="fp8")


def test_a_block_fp8_checkpoint_rounds_inputs_by_the_same_blocks(tmp_path):
    peer = write_block_fp8(tmp_path, (32, 64))

    def round_blocks(_, inputs):
        blocks = inputs[0].unflatten(-1, (-1, 64))
        scales = blocks.abs().amax(-1, keepdim=True) / 448
        return ((blocks / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)

    for name, module in peer.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(round_blocks)
    assert_gives(tmp_path, logits_of(peer, PROMPT))


class Fp8Cache(DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self.scales = scales

    def update(self, keys, values, layer, *_, **__):
        keys, values = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((keys, values), self.scales[layer], strict=True)
        )
        return super().update(keys, values, layer)


def add_tensors(folder, tensors):
    stored = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file(stored | tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("scales", [[(1, 1), (1, 1)], [(0.03, 0.005), (0.011, 0.3)]])
def test_an_fp8_cache_uses_the_checkpoint_s_scales(scales, tmp_path):
    peer = write_checkpoint(tmp_path, "llama", **SIZES)
    own = {
        f"model.layers.{layer}.self_attn.{kind}_scale": torch.tensor([scale])
        for layer, pair in enumerate(scales)
        for kind, scale in zip("kv", pair, strict=True)
        if scale != 1
    }
    add_tensors(tmp_path, own)
    with torch.no_grad():
        expected = peer(torch.tensor([PROMPT]), past_key_values=Fp8Cache(scales)).logits[0]
    assert (expected - logits_of(peer, PROMPT)).abs().max() > 0.01
    assert_gives(tmp_path, expected, kv_cache_dtype="fp8")


@pytest.mark.parametrize(("scale", "message"), [([0.1, 0.2], "has 2 scales"), ([0.0], "positive")])
def test_cache_scales_that_cannot_be_used_are_refused(scale, message, tmp_path):
    write_checkpoint(tmp_path, "llama")
    add_tensors(tmp_path, {"model.layers.1.self_attn.v_scale": torch.tensor(scale)})
    with pytest.raises(InputError, match=message):
        find_weights(open_checkpoint(str(tmp_path), kv_cache_dtype="fp8"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "fp8"}, "needs fp8 weights"),
        ({"activations": "fp8", "weights": "int8"}, "needs fp8 weights"),
        ({"activations": "int8"}, "use auto, fp8, full"),
        ({"kv_cache_dtype": "e5m2"}, "use auto or fp8"),
        ({"max_model_len": 2049}, "context of 2048"),
        ({"max_model_len": "8k"}, "whole number"),
    ],
)
def test_options_that_cannot_apply_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        LLM("random:micro", **options)


def test_max_model_len_bounds_prompts_and_answers():
    with LLM("random:micro", device="cpu", max_model_len=12) as llm:
        assert len(llm.generate([5] * 9, max_new_tokens=None, ignore_eos=True).token_ids) == 3
        with pytest.raises(InputError, match="12"):
            llm.generate([5] * 13)


def test_rows_are_not_resumed_with_another_precision():
    choices = [{}, {"activations": "fp8"}, {"kv_cache_dtype": "fp8"}]
    checkpoints = [open_checkpoint("random:micro", weights="fp8", **each) for each in choices]
    stamps = {run_stamp(each, resolve_options(), {}).for_line(0) for each in checkpoints}
    assert len(stamps) == 3
