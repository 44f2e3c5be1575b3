"""transformers says which fields of a generation config change its output."""

import json
import re
from dataclasses import replace

import pytest
import torch
from checkpoints import greedy_of, write_checkpoint, write_tokenizer
from commands import run_in_process
from transformers import GenerationConfig

from graphfence import InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.engine.generation_config import note_unapplied, with_overrides
from graphfence.inference.engine.settings import make_request
from graphfence.inference.text.tokenizer import open_tokenizer

PROMPT = [1, 40, 41]
VALUES = (True, 3, 0.5, [50], [[50]], [[50, 51]], "a", "quantized")


@pytest.mark.filterwarnings("ignore")
def test_each_field_is_applied_or_refused_or_changes_nothing(tmp_path):
    peer, _ = write_checkpoint(tmp_path, "llama", num_hidden_layers=1), write_tokenizer(tmp_path)
    checkpoint = open_checkpoint(str(tmp_path))
    tokenizer = open_tokenizer(checkpoint)
    base = {"do_sample": True, "temperature": 0.9}

    def ours(fields):
        changed = replace(checkpoint, generation={**base, **fields})
        try:
            return make_request(changed, tokenizer, PROMPT, {"seed": 0}), ""
        except ValueError as error:
            return None, str(error)

    def theirs(fields):
        torch.manual_seed(0)
        config = GenerationConfig(**{**base, "max_new_tokens": 6, **fields})
        tokens = torch.tensor([PROMPT])
        out = peer.generate(tokens, config, attention_mask=torch.ones_like(tokens))
        return getattr(out, "sequences", out).tolist()

    plain, expected, silent = ours({})[0], theirs({}), set()
    for name in GenerationConfig().to_dict():
        for value in VALUES:
            request, said = ours({name: value})
            if request != plain or name in said or name == "do_sample":
                continue
            # Compiling takes minutes, and is meant to change nothing.
            if name in ("compile_config", "continuous_batching_config"):
                continue
            try:
                found = theirs({name: value})
            except Exception:  # not a value for this field
                continue
            silent.add(name)
            assert found == expected, (name, value)
    assert {"use_cache", "pad_token_id", "length_penalty", "output_scores"} <= silent


@pytest.mark.parametrize(
    "fields",
    [
        {"epsilon_cutoff": 3e-4},
        {"typical_p": 0.9},
        {"min_length": 5},
        {"bad_words_ids": [[5], [6, 7]]},
        {"begin_suppress_tokens": [0]},
        {"forced_eos_token_id": 0},
        {"num_beams": 2},
        {"no_repeat_ngram_size": 3},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_is_not_applied_is_refused_until_the_user_unsets_it(fields):
    [name] = fields
    checkpoint = replace(open_checkpoint("random:micro"), generation=fields)
    with pytest.raises(InputError, match=f"sets {name}, .*'{{\"{name}\": null}}'"):
        make_request(checkpoint, None, PROMPT, {"temperature": 1})
    assert make_request(with_overrides(checkpoint, {name: None}), None, PROMPT, {"temperature": 1})


def test_fields_that_transformers_would_not_apply_either_are_accepted(caplog):
    fields = {"typical_p": 0.9, "chat_format": "chatml", "max_length": 2048}
    checkpoint = replace(open_checkpoint("random:micro"), generation=fields)
    assert not make_request(checkpoint, None, PROMPT, {}).sampling.draws
    note_unapplied(checkpoint)
    [note] = caplog.messages
    assert "unknown field chat_format" in note


def test_the_flag_that_the_refusal_names_lets_the_model_run(tmp_path, capsys):
    peer = write_checkpoint(tmp_path, "llama", num_hidden_layers=1)
    (tmp_path / "generation_config.json").write_text('{"num_beams": 2}')
    (tmp_path / "in").write_text(json.dumps({"prompt": PROMPT, "max_new_tokens": 3}))
    command = ["generate", tmp_path, "--device=cpu", "--input", tmp_path / "in"]
    command += ["--output", tmp_path / "out"]
    assert run_in_process(*command) == 2
    remedy = re.search("--generation-config '(.*?)'", capsys.readouterr().err)[1]
    assert run_in_process(*command, "--generation-config", remedy) == 0
    assert json.loads((tmp_path / "out").read_text())["token_ids"] == greedy_of(peer, PROMPT, 3)
    assert run_in_process(*command, '--generation-config={"num_beams": 1, "top_k": 2}') == 2
    assert "other settings" in capsys.readouterr().err
