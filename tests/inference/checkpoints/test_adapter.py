"""LoRAs that peft wrote, against what peft computes with them."""

import shutil
from copy import deepcopy

import pytest
import torch
from checkpoints import (
    FAMILIES,
    SMOL,
    against_transformers,
    edit,
    logits_of,
    prompt_of,
    relative_error,
    write_checkpoint,
)
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from graphfence import LLM, InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.parity.text import render

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following rank_pattern")
PROMPT = prompt_of(20)
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
KEY = "base_model.model.model.layers.0.self_attn.q_proj"
ENDS = ["embed_tokens", "lm_head"]


def write_adapter(root, family="llama", vocabulary=None, embeddings="auto", **settings):
    """Writes `base` and `lora`, and returns the logits of the model that peft trained."""
    write_checkpoint(root / "base", family)
    base = AutoModelForCausalLM.from_pretrained(root / "base")
    plain = logits_of(base, PROMPT)
    base.resize_token_embeddings(vocabulary, mean_resizing=False)
    usual = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    model = get_peft_model(base, LoraConfig(**usual | deepcopy(settings))).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(root / "lora", save_embedding_layers=embeddings)
    expected = logits_of(model, PROMPT)
    assert relative_error(plain, expected[:, :131]) > 0.05
    return expected


def assert_is(expected, model, **options):
    with LLM(model, device="cpu", **options) as llm:
        assert relative_error(llm.logits(PROMPT), expected) < 1e-4


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapter")
    return root, write_adapter(root)


@pytest.fixture
def expected(written, tmp_path):
    """With copies of `base` and `lora` in the test's folder."""
    shutil.copytree(written[0], tmp_path, dirs_exist_ok=True)
    edit(tmp_path / "lora" / CONFIG, base_model_name_or_path=str(tmp_path / "base"))
    return written[1]


@pytest.mark.parametrize("form", ["beside", "alone", "alone with a config", "flag"])
def test_each_form_with_a_byte_order_mark(form, expected, tmp_path):
    base, lora = tmp_path / "base", tmp_path / "lora"
    if form in ("beside", "flag"):
        edit(lora / CONFIG, base_model_name_or_path="/where/it/was/trained")
    (lora / CONFIG).write_text((lora / CONFIG).read_text(), "utf-8-sig")
    if form == "beside":
        shutil.copytree(base, lora, dirs_exist_ok=True)
    if form == "alone with a config":
        shutil.copy(base / "config.json", lora)
    model, options = (base, {"adapter": lora}) if form == "flag" else (lora, {})
    assert_is(expected, model, **options)
    assert against_transformers(model, **options).verdict == "agree"


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_with_patterns_and_rslora(family, tmp_path):
    patterns = {
        "rank_pattern": {"^model.layers.1.mlp.up_proj": 7, "up_proj": 2, "proj": 9, "[ko]_proj": 3},
        "alpha_pattern": {r"layers\.0\..*_proj": 2.5, "v_proj": 11},
    }
    assert_is(write_adapter(tmp_path, family, use_rslora=True, **patterns), tmp_path / "lora")


@pytest.mark.parametrize("family", ["llama", "qwen2"], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "settings",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens", "norm"]},
        {"modules_to_save": ["layers.1.mlp", "input_layernorm"], "bias": "all"},
        {"modules_to_save": ENDS, "ensure_weight_tying": True},
        {"modules_to_save": ENDS, "vocabulary": 140},
        {"modules_to_save": ["lm_head"], "vocabulary": 140},
        {"vocabulary": 140},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "embeddings": False},
        {"target_modules": ENDS, "vocabulary": 140},
        {"target_modules": ENDS, "ensure_weight_tying": True},
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": 1, "bias": "lora_only"},
        {"target_modules": r".*\.mlp\..*_proj", "exclude_modules": ["up_proj"]},
    ],
    ids=lambda settings: " ".join(f"{k}={v}" for k, v in settings.items()),
)
def test_saved_modules_embeddings_and_new_tokens(family, settings, tmp_path, caplog):
    assert_is(write_adapter(tmp_path, family, **settings), tmp_path / "lora")
    assert not [record for record in caplog.records if record.name.startswith("graphfence")]
    if "vocabulary" in settings:
        assert against_transformers(tmp_path / "lora").verdict == "agree"


def test_each_rank_s_slices_are_those_of_peft_s_merge(tmp_path):
    write_adapter(tmp_path, target_modules=r".*(_proj|embed_tokens|lm_head)")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    merged = PeftModel.from_pretrained(base, tmp_path / "lora").merge_and_unload().state_dict()
    weights = find_weights(open_checkpoint(str(tmp_path / "lora")))
    for shard in weights.spec.shards(4):
        parameters = weights.spec.parameters(shard).values()
        for piece in (piece for each in parameters for piece in each.slices()):
            out = torch.empty([len(part) for part in piece.block])
            weights.source.read_into(out, piece.name, piece.shape, piece.block)
            slices = tuple(slice(part.start, part.stop) for part in piece.block)
            torch.testing.assert_close(out, merged[piece.name][slices])


def test_an_adapter_s_own_tokenizer_comes_first(expected, tmp_path):
    base, lora = tmp_path / "base", tmp_path / "lora"
    for folder in (base, lora):
        shutil.copy(open_checkpoint(SMOL).files.folder / "tokenizer.json", folder)
        assert open_checkpoint(str(lora)).tokenizer_files.folder == folder
        assert open_checkpoint(str(base), adapter=lora).tokenizer_files.folder == folder


@pytest.mark.parametrize(
    "fields",
    [
        {"use_dora": True},
        {"lora_bias": True},
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"init_lora_weights": "pissa_niter_4"},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"trainable_token_indices": [0]},
        {"alora_invocation_tokens": [1]},
        {"target_parameters": ["up_proj.weight"]},
        {"a_later_variant": {"x": 1}},
        {"r": "4"},
        {"r": 5},
        {"lora_alpha": float("nan")},
        {"rank_pattern": {"(": 4}},
        {"alpha_pattern": {"q_proj": None}},
        {"target_modules": ["q_proj"]},
        {"modules_to_save": ["lm_head"]},
        {"base_model_name_or_path": None},
    ],
    ids=str,
)
def test_what_is_not_merged_is_refused_by_name(fields, expected, tmp_path):
    edit(tmp_path / "lora" / CONFIG, **fields)
    with pytest.raises(InputError, match=rf"\b{next(iter(fields))}\b"):
        LLM(tmp_path / "lora", device="cpu")


def test_an_adapter_that_cannot_be_used(expected, tmp_path):
    base, lora = tmp_path / "base", tmp_path / "lora"
    tensors = {name: tensor.clone() for name, tensor in load_file(lora / WEIGHTS).items()}

    def refused(words, model=lora, **options):
        with pytest.raises(InputError, match=words):
            LLM(model, device="cpu", **options)

    refused("has no adapter_config.json", base, adapter=base)
    refused("takes no adapter", "random:micro", adapter=lora)
    refused("an adapter of its own", adapter=base)
    save_file(tensors | {f"{KEY}.lora_magnitude_vector": torch.ones(72)}, lora / WEIGHTS)
    refused("lora_magnitude_vector, which is not merged")
    save_file({k: v for k, v in tensors.items() if k != f"{KEY}.lora_B.weight"}, lora / WEIGHTS)
    refused("lacks .*q_proj.lora_B")
    save_file({"base_model.model.model.embed_tokens.weight": torch.ones(140, 72)}, lora / WEIGHTS)
    refused("changes the vocabulary, but has no lm_head")
    save_file({k: v for k, v in tensors.items() if not k.startswith(KEY)}, lora / WEIGHTS)
    refused("no tensors for 1 of the modules that it targets, such as .*0.self_attn.q_proj")
    shutil.copy(lora / WEIGHTS, base)
    refused("has adapter_model.safetensors but no adapter_config.json", base)
    (base / WEIGHTS).unlink()
    save_file({}, lora / WEIGHTS)
    refused("has no tensors")
    edit(lora / CONFIG, base_model_name_or_path=str(lora))
    refused("has an adapter itself")
    edit(lora / CONFIG, base_model_name_or_path="/where/it/was/trained")
    refused("base cannot be had.*--adapter")
    (lora / WEIGHTS).write_bytes(b"short")
    refused("truncated")
    (lora / WEIGHTS).rename(lora / "adapter_model.bin")
    refused("pickled adapter")


def test_without_peft_parity_says_what_it_did_not_compare(expected, tmp_path, monkeypatch):
    monkeypatch.setattr("graphfence.inference.checkpoints.pretrained.find_spec", lambda _: None)
    outcome = against_transformers(tmp_path / "lora")
    assert not outcome.runs and "not run: peft is not installed" in render(outcome)
    assert "did not run" in render(outcome) and "pip install peft" in render(outcome)
