"""transformers says which fields of a generation config change its output."""

from dataclasses import replace

import pytest
import torch
from checkpoints import write_checkpoint, write_tokenizer
from transformers import GenerationConfig

from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.engine.settings import make_request, note_unapplied
from graphfence.inference.text.tokenizer import open_tokenizer

PROMPT = [1, 40, 41]
VALUES = (True, 3, 0.5, [50], [[50]], [[50, 51]], "a", "quantized")


@pytest.mark.filterwarnings("ignore")
def test_each_field_is_applied_or_named_or_changes_nothing(tmp_path, caplog):
    peer, _ = write_checkpoint(tmp_path, "llama", num_hidden_layers=1), write_tokenizer(tmp_path)
    checkpoint = open_checkpoint(str(tmp_path))
    tokenizer = open_tokenizer(checkpoint)
    base = {"do_sample": True, "temperature": 0.9}

    def ours(fields):
        changed = replace(checkpoint, generation={**base, **fields})
        caplog.clear()
        note_unapplied(changed)
        try:
            return make_request(changed, tokenizer, PROMPT, {"seed": 0}), caplog.text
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
        {"min_new_tokens": 5},
        {"bad_words_ids": [[5], [6, 7]]},
        {"begin_suppress_tokens": [0]},
        {"forced_eos_token_id": 0},
        {"max_length": 100},
        {"a_field_of_the_future": 1},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_that_is_not_applied_is_named(fields, caplog):
    note_unapplied(replace(open_checkpoint("random:micro"), generation=fields))
    [note] = caplog.messages
    assert f"sets {next(iter(fields))}, which graphfence does not apply" in note
