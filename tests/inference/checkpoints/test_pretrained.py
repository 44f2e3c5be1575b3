"""transformers gets every checkpoint that we can read."""

import pytest
import torch
from checkpoints import FAMILIES, logits_of, prompt_of, write_checkpoint

from graphfence.inference.checkpoints.files import ModelFiles
from graphfence.inference.checkpoints.pretrained import load_pretrained


@pytest.mark.parametrize("generation", [True, False])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_and_the_index_as_an_editor_saves_them(tmp_path, encoding, generation):
    written = write_checkpoint(tmp_path, "llama", shard_size="100KB", eos_token_id=7)
    assert (tmp_path / "model.safetensors.index.json").exists()
    if not generation:
        (tmp_path / "generation_config.json").unlink()
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding)
    loaded = load_pretrained(ModelFiles(tmp_path, str(tmp_path)), "cpu", torch.float32)
    assert torch.equal(logits_of(loaded, prompt_of(5)), logits_of(written, prompt_of(5)))
    assert loaded.generation_config.eos_token_id == 7 and not loaded.training


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_its_weights_in_the_dtype_asked_for(tmp_path, family):
    written = write_checkpoint(tmp_path, family).bfloat16().state_dict()
    loaded = load_pretrained(
        ModelFiles(tmp_path, str(tmp_path)), "cpu", torch.bfloat16
    ).state_dict()
    torch.testing.assert_close(loaded, written, rtol=0, atol=0)
