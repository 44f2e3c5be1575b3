"""The text model inside a multimodal checkpoint."""

import json

import pytest
import torch
from checkpoints import EAGER, against_transformers, edit, logits_of, relative_error
from inference.checkpoints.test_config import PROMPT, SHAPING, SUPPORTED, changes
from inference.checkpoints.test_families import assert_is
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText
from wrappers import WRAPPERS, text_config, write_wrapped

from graphfence import LLM, InputError


@pytest.mark.parametrize("original_format", [False, True])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_text_model_is_run_and_the_rest_is_dropped(wrapper, original_format, tmp_path, caplog):
    whole = write_wrapped(tmp_path, wrapper, original_format)
    tensors = load_file(tmp_path / "model.safetensors")
    assert any("vis" in name for name in tensors)
    save_file(tensors | {"mtp.fc.weight": torch.ones(2, 2)}, tmp_path / "model.safetensors")
    assert_is(tmp_path, whole)
    assert "no use for" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_parity_has_a_row_for_transformers(wrapper, tmp_path):
    write_wrapped(tmp_path, wrapper)
    assert [run.agrees for run in against_transformers(tmp_path).runs][:1] == [True]


@pytest.mark.parametrize("family", ["mistral", "ministral"])
def test_mistral_3_around_its_other_text_models_with_a_tied_head(family, tmp_path):
    fields = {"text_config": text_config(family), "tie_word_embeddings": True}
    assert_is(tmp_path, write_wrapped(tmp_path, "mistral3", **fields))


def test_another_text_model_is_refused_by_name(tmp_path):
    write_wrapped(tmp_path, "mistral3")
    edit(tmp_path / "config.json", text_config=text_config("llama"))
    with pytest.raises(InputError, match="in text_config, model_type 'llama' is not supported"):
        LLM(tmp_path, device="cpu")


def test_quantization_rules_may_name_modules_as_the_wrapper_does_in_memory(tmp_path):
    whole = write_wrapped(tmp_path, "mistral3")
    tensors = load_file(tmp_path / "model.safetensors")
    stored = "language_model.model.layers.1.mlp.down_proj"
    in_memory = "model.language_model.layers.1.mlp.down_proj"
    codes = (tensors[f"{stored}.weight"] * 128).round()
    tensors[f"{stored}.weight"] = codes.to(torch.int8)
    tensors[f"{stored}.weight_scale"] = torch.full((len(codes), 1), 1 / 128)
    save_file(tensors, tmp_path / "model.safetensors")
    whole.get_submodule(in_memory).weight.data = codes / 128
    group = {"targets": [in_memory], "weights": {"num_bits": 8, "strategy": "channel"}}
    stated = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    stated["config_groups"] = {"group_0": group}
    edit(tmp_path / "config.json", quantization_config=stated)
    assert_is(tmp_path, whole)

    edit(tmp_path / "config.json", quantization_config=stated | {"ignore": [in_memory]})
    with pytest.raises(InputError, match="leaves that module unquantized"):
        LLM(tmp_path, device="cpu")


@pytest.mark.parametrize("transposed", [False, True])
def test_qwen3_vl_s_fused_experts_either_way_round(transposed, tmp_path):
    whole = write_wrapped(tmp_path, "qwen3_vl_moe")
    tensors = {
        name: (x.mT if transposed and ".experts." in name else x).contiguous().clone()
        for name, x in whole.state_dict().items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    assert_is(tmp_path, whole)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["qwen3_vl", "qwen3_vl_moe"])
def test_each_field_of_a_text_model_that_has_no_plain_form(wrapper, tmp_path):
    """It gives transformers' logits, or is refused by name."""
    config = write_wrapped(tmp_path / "same", wrapper).config.text_config
    original, faults = json.loads((tmp_path / "same" / "config.json").read_text()), {}
    for index, (name, value) in enumerate(changes(config)):
        folder = tmp_path / (str(index) if name in SHAPING else "same")
        if name in SHAPING:
            text = WRAPPERS[wrapper]["text_config"] | {name: value}
            write_wrapped(folder, wrapper, text_config=text)
        else:
            edit(folder / "config.json", text_config=original["text_config"] | {name: value})
        try:
            with LLM(folder, device="cpu") as llm:
                found = llm.logits(PROMPT)
        except InputError as error:
            if name in SUPPORTED or name not in str(error):
                faults[name, repr(value)] = f"refused: {error}"
            continue
        peer = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, **EAGER)
        peer.config.text_config.return_dict, peer.config.text_config.use_cache = True, False
        if not (error := relative_error(found, logits_of(peer, PROMPT))) < 1e-4:
            faults[name, repr(value)] = f"off by {error:.1e}"
    assert faults == {}
