"""transformers gets every checkpoint that we can read."""

import pytest
import torch
from checkpoints import FAMILIES, against_transformers, edit, logits_of, prompt_of, write_checkpoint

from graphfence.inference.checkpoints.files import ModelFiles
from graphfence.inference.checkpoints.pretrained import Origin, load_pretrained


@pytest.mark.parametrize("generation", [True, False])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_and_the_index_as_an_editor_saves_them(tmp_path, encoding, generation):
    written = write_checkpoint(tmp_path, "llama", shard_size="100KB", eos_token_id=7)
    assert (tmp_path / "model.safetensors.index.json").exists()
    if not generation:
        (tmp_path / "generation_config.json").unlink()
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding)
    loaded = load_pretrained(Origin(str(tmp_path)), "cpu", torch.float32)
    assert torch.equal(logits_of(loaded, prompt_of(5)), logits_of(written, prompt_of(5)))
    assert loaded.generation_config.eos_token_id == 7 and not loaded.training


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_its_weights_in_the_dtype_asked_for(tmp_path, family):
    written = write_checkpoint(tmp_path, family).bfloat16().state_dict()
    loaded = load_pretrained(Origin(str(tmp_path)), "cpu", torch.bfloat16).state_dict()
    torch.testing.assert_close(loaded, written, rtol=0, atol=0)


def test_an_index_with_no_metadata_and_remote_code_that_is_not_run(tmp_path):
    written = write_checkpoint(tmp_path, "llama", shard_size="100KB")
    edit(tmp_path / "model.safetensors.index.json", ["metadata"])
    (tmp_path / "theirs.py").write_text("raise SystemExit('this ran')")
    classes = {"AutoConfig": "theirs.Config", "AutoModelForCausalLM": "theirs.Model"}
    edit(tmp_path / "config.json", auto_map=classes, quantization_config=None)
    loaded = load_pretrained(Origin(str(tmp_path)), "cpu", torch.float32)
    assert torch.equal(logits_of(loaded, prompt_of(5)), logits_of(written, prompt_of(5)))


@pytest.mark.parametrize("missing", [[], ["head_dim"]])
def test_parity_refutes_a_wrong_reading_of_the_config(missing, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, "mistral")
    edit(tmp_path / "config.json", missing, layer_types=["full_attention", "sliding_attention"])
    assert against_transformers(tmp_path).verdict == "agree"
    stock = ModelFiles.read_json

    def careless(files, name):
        return {k: v for k, v in (stock(files, name) or {}).items() if k != "layer_types"}

    monkeypatch.setattr(ModelFiles, "read_json", careless)
    assert against_transformers(tmp_path).verdict == "disagree"


def test_a_reference_that_fails_is_no_pass(tmp_path):
    write_checkpoint(tmp_path, "llama")
    edit(tmp_path / "config.json", pad_token_id=1000)
    outcome = against_transformers(tmp_path)
    assert [(cell.mode, cell.excused) for cell in outcome.not_run] == [("transformers", False)]
    assert "did not run: Padding_idx" in outcome.notes[0]
