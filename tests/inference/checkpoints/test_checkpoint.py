"""Checkpoints as people have them, and the ones that are refused."""

import shutil

import pytest
import torch
from checkpoints import (
    SMOL,
    edit,
    logits_of,
    prompt_of,
    relative_error,
    write_checkpoint,
    write_config,
)
from safetensors.torch import load_file, save_file

from graphfence import LLM, InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint

PROMPT = prompt_of(50)
INDEX = "model.safetensors.index.json"


def assert_is(folder, peer):
    with LLM(folder, device="cpu") as llm:
        assert relative_error(llm.logits(PROMPT), logits_of(peer, PROMPT)) < 1e-4


def assert_refused(model, words, **options):
    with pytest.raises(InputError, match=words):
        LLM(model, device="cpu", **options)


@pytest.mark.parametrize(
    ("family", "key"), [("llama", "rope_type"), ("mistral", "type"), ("qwen3", "type")]
)
def test_the_older_spelling_of_rope_and_dtype(family, key, tmp_path):
    peer = write_checkpoint(tmp_path, family)
    scaling = dict(peer.config.rope_parameters)
    theta, scaling[key] = scaling.pop("rope_theta"), scaling.pop("rope_type")
    older = {"rope_theta": theta, "rope_scaling": scaling, "torch_dtype": "float16"}
    edit(tmp_path / "config.json", ["rope_parameters", "dtype"], **older)
    assert_is(tmp_path, peer)
    assert open_checkpoint(str(tmp_path)).dtype == "float16"


def test_mistral_s_window_is_4096_unless_it_is_null(tmp_path):
    write_checkpoint(tmp_path, "mistral", sliding_window=None)
    assert [layer.mixer.window for layer in open_checkpoint(str(tmp_path)).spec.layers] == [0, 0]
    edit(tmp_path / "config.json", ["sliding_window"])
    layers = open_checkpoint(str(tmp_path)).spec.layers
    assert [layer.mixer.window for layer in layers] == [4096, 4096]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_a_windows_editor_in_a_folder_with_accents(encoding, tmp_path):
    folder = tmp_path / "mes modèles [1]"
    peer = write_checkpoint(folder, "llama", shard_size="60KB")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    for path in open_checkpoint(SMOL).files.folder.glob("tokenizer*"):
        shutil.copy(path, folder)
    assert_is(folder, peer)


def test_remote_code_is_never_run(tmp_path):
    peer = write_checkpoint(tmp_path, "llama")
    (tmp_path / "theirs.py").write_text("raise SystemExit('this ran')")
    classes = {"AutoConfig": "theirs.Config", "AutoTokenizer": ["theirs.Tokenizer", None]}
    edit(tmp_path / "config.json", auto_map=classes)
    for path in open_checkpoint(SMOL).files.folder.glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    edit(tmp_path / "tokenizer_config.json", auto_map=classes)
    assert_is(tmp_path, peer)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a language model"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic' is not supp"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes.*not supp"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"hidden_size": "72"}, "hidden_size = '72'"),
        ({"num_key_value_heads": 2}, "2 KV heads do not divide"),
        ({"num_hidden_layers": 3}, "the weights lack model.layers.2"),
        ({"intermediate_size": 100}, r"is \[101, 72\] in model.safetensors"),
    ],
)
def test_a_config_that_cannot_run(fields, words, tmp_path):
    write_checkpoint(tmp_path, "llama")
    edit(tmp_path / "config.json", **fields)
    assert_refused(tmp_path, words)


def test_broken_json_is_named_with_its_line(tmp_path):
    (tmp_path / "config.json").write_text('{\n"model_type": "llama",\n}')
    assert_refused(tmp_path, r"config.json is not readable JSON.*line \d")


def test_a_gguf_file_is_called_one(tmp_path):
    (tmp_path / "model.Q4_K_M.gguf").write_bytes(b"GGUF")
    for model in (tmp_path / "model.Q4_K_M.gguf", tmp_path, "org/repository/model.gguf"):
        assert_refused(model, "is in GGUF")
    write_config(tmp_path)
    assert_refused(tmp_path, "is in GGUF")


def test_weights_that_cannot_be_used(tmp_path):
    write_checkpoint(tmp_path, "llama")
    file = tmp_path / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    file.write_bytes(file.read_bytes()[:-100])
    assert_refused(tmp_path, "truncated", ranks=2)
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"].to(torch.int8)}, file)
    assert_refused(tmp_path, "lm_head.weight is quantized to I8")
    file.unlink()
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    assert_refused(tmp_path, "Pickled weights")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gone.safetensors", "is missing"),
        ("../other/model.safetensors", "outside the model's folder"),
        ("{other}/model.safetensors", "outside the model's folder"),
    ],
)
def test_an_index_that_names_a_wrong_file(name, words, tmp_path):
    write_checkpoint(tmp_path / "other", "llama")
    write_checkpoint(tmp_path / "model", "llama", shard_size="60KB")
    weight_map = {"lm_head.weight": name.format(other=tmp_path / "other")}
    edit(tmp_path / "model" / INDEX, weight_map=weight_map)
    assert_refused(tmp_path / "model", words)


def test_a_model_too_big_for_the_machine_is_refused_before_it_loads(monkeypatch):
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 10**6, "SC_PAGE_SIZE": 4000}.get)
    assert_refused("random:8b", "needs 32.1 GB for its weights, but the cpu device has 4.0 GB")
