"""LoRAs that peft wrote for experts and for multimodal wrappers, against what peft computes."""

from copy import deepcopy

import pytest
import torch
from checkpoints import (
    EAGER,
    against_transformers,
    edit,
    logits_of,
    relative_error,
    write_checkpoint,
)
from inference.checkpoints.test_adapter import CONFIG, PROMPT, WEIGHTS, assert_is
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from wrappers import WRAPPERS, write_wrapped

from graphfence import LLM, InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.weights import find_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
PROJECTIONS = ["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def write_adapter(root, family, **settings):
    """Writes `base` and `lora`, and returns the model that peft trained."""
    (write_wrapped if family in WRAPPERS else write_checkpoint)(root / "base", family)
    auto = AutoModelForImageTextToText if family in WRAPPERS else AutoModelForCausalLM
    base = auto.from_pretrained(root / "base", **EAGER)
    plain = logits_of(base, PROMPT)
    config = LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **deepcopy(settings))
    model = get_peft_model(base, config).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(root / "lora")
    assert relative_error(plain, logits_of(model, PROMPT)) > 0.01
    return model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {"target_modules": "all-linear", "target_parameters": BOTH}),
        (
            "gpt_oss",
            {
                "target_modules": PROJECTIONS,
                "target_parameters": ["0.mlp.experts.down_proj", "1.mlp.experts.gate_up_proj"],
            },
        ),
        (
            "qwen3_moe",
            {
                "target_parameters": [*BOTH, "gate.weight"],
                "rank_pattern": {"experts.gate_up_proj": 2, "gate.weight": 1},
                "alpha_pattern": {"experts.down_proj": 9},
                "use_rslora": True,
            },
        ),
        ("qwen3_moe", {"target_modules": PROJECTIONS}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("granitemoe", {"target_modules": [], "target_parameters": [*BOTH, "router.weight"]}),
        ("deepseek_v3", {"target_modules": "all-linear"}),
        ("qwen3_5_moe", {"target_modules": "all-linear", "target_parameters": BOTH}),
        ("qwen3_vl_moe", {"target_modules": ["v_proj"], "target_parameters": BOTH}),
        ("gemma3", {"target_modules": "all-linear"}),
        ("gemma3", {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["lm_head"]}),
        (
            "mistral3",
            {
                "target_modules": r"model\.language_model\..*_proj",
                "alpha_pattern": {"language_model.layers.1.mlp.up_proj": 20},
                "modules_to_save": ["language_model.norm"],
            },
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else " ".join(each),
)
def test_it_gives_peft_s_logits(family, settings, tmp_path):
    assert_is(logits_of(write_adapter(tmp_path, family, **settings), PROMPT), tmp_path / "lora")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "gpt_oss"])
def test_parity_compares_it_with_peft(family, tmp_path):
    write_adapter(tmp_path, family, target_modules="all-linear", target_parameters=BOTH)
    assert against_transformers(tmp_path / "lora").verdict == "agree"


def test_an_adapter_from_when_the_wrapper_named_its_modules_otherwise(tmp_path):
    model, lora = write_adapter(tmp_path, "gemma3", target_modules=["q_proj"]), tmp_path / "lora"
    new, old = ".model.language_model.", ".language_model.model."
    tensors = {key.replace(new, old): x.clone() for key, x in load_file(lora / WEIGHTS).items()}
    save_file(tensors, lora / WEIGHTS)
    edit(lora / CONFIG, target_modules=r"language_model\.model\..*q_proj")
    assert_is(logits_of(model, PROMPT), lora)

    save_file({key: x for key, x in tensors.items() if f"{old}layers.1" not in key}, lora / WEIGHTS)
    with pytest.raises(InputError, match="no tensors for 1 of the modules that it targets"):
        LLM(lora, device="cpu")


def test_each_rank_s_slices_of_the_experts_are_those_of_peft_s_merge(tmp_path):
    model = write_adapter(tmp_path, "gpt_oss", target_modules=[], target_parameters=BOTH)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    sources = [find_weights(open_checkpoint(str(tmp_path / each))) for each in ("lora", "merged")]
    for shard in sources[0].spec.shards(3):
        for parameter in sources[0].spec.parameters(shard).values():
            for name, shape, block in parameter.slices():
                pair = torch.empty([2, *map(len, block)])
                for out, weights in zip(pair, sources, strict=True):
                    weights.source.read_into(out, name, shape, block)
                torch.testing.assert_close(*pair)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"target_parameters": ["gate_up_proj"]}, "rank_pattern and target_parameters call for"),
        ({"target_parameters": ["down_proj"]}, "base_layer.lora_A.weight, which is not merged"),
        ({"target_parameters": [*BOTH, "down_proj_bias"]}, "target_parameters have the .* biases"),
        ({"target_parameters": "down_proj"}, "target_parameters = 'down_proj'"),
        ({"r": 2}, r"call for \[10, 37\]"),
    ],
)
def test_settings_that_do_not_fit_the_experts_tensors_are_refused(fields, words, tmp_path):
    write_adapter(tmp_path, "gpt_oss", target_modules=[], target_parameters=BOTH)
    edit(tmp_path / "lora" / CONFIG, **fields)
    with pytest.raises(InputError, match=words):
        LLM(tmp_path / "lora", device="cpu")
