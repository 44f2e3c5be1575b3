"""What Gemma 4 adds to the tests of every family: its published kinds, and its shared caches."""

import pytest
import torch
from checkpoints import edit, greedy_of, logits_of, prompt_of, relative_error, write_checkpoint
from inference.checkpoints.test_families import assert_is
from inference.checkpoints.test_quantized import INT8, PROMPT, ROWS, assert_gives, codes_of
from on_rank import engine_of, run, serve
from quantizers import write_compressed
from rank_pool import on_ranks
from safetensors.torch import load_file, save_file

from graphfence import LLM, InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.runtime.options import resolve_options
from graphfence.inference.scheduling.request import Request
from graphfence.selfcheck.dry_run import check_dry

SLOW = pytest.mark.slow
FULL, SLIDING = "full_attention", "sliding_attention"
SMALL = {"enable_moe_block": False, "attention_k_eq_v": False, "attention_bias": False}
LARGE = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "attention_bias": False}
# Layers 4 and 5 own the caches that the last three read, and each repeats two layers before it.
DEEP = {
    "num_hidden_layers": 9,
    "layer_types": [SLIDING, FULL, SLIDING, FULL, SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 3,
}


@pytest.mark.parametrize(
    "fields", [SMALL, LARGE, LARGE | {"enable_moe_block": False}], ids=["E2B", "26B-A4B", "31B"]
)
def test_each_published_kind_with_its_config_as_published(fields, tmp_path):
    peer = write_checkpoint(tmp_path, "gemma4_text", **fields)
    global_heads = {"global_head_dim": 10, "num_global_key_value_heads": 1}
    edit(tmp_path / "config.json", ["per_layer_config"], **global_heads)
    assert_is(tmp_path, peer)


def conversation(peer, turns):
    """Each turn's request, and transformers' answer to it."""
    text, requests, answers = [], [], []
    for turn in range(turns):
        text += prompt_of(19, seed=turn)
        requests.append(Request(tuple(text), 6))
        answers.append(greedy_of(peer, text, 6))
        text += answers[-1]
    return requests, answers


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=SLOW), pytest.param(4, marks=SLOW)])
def test_several_turns_reuse_the_shared_caches(ranks, tmp_path):
    # With a tied head, a random model repeats its last token.
    peer = write_checkpoint(tmp_path, "gemma4_text", tie_word_embeddings=False, **SMALL, **DEEP)
    requests, answers = conversation(peer, turns=3)
    arguments = open_checkpoint(str(tmp_path)), [[request] for request in requests]
    for found in on_ranks(serve, *arguments, ranks=ranks) if ranks > 1 else [serve(*arguments)]:
        assert found == [[answer] for answer in answers]


@SLOW
@pytest.mark.parametrize("draft", [None, "ngram", "itself"])
def test_a_small_cache_and_drafts_give_transformers_tokens(draft, tmp_path):
    peer = write_checkpoint(tmp_path, "gemma4_text", tie_word_embeddings=False)
    prompts = [prompt_of(5, seed) * 3 for seed in range(3)]
    draft = str(tmp_path) if draft == "itself" else draft
    with engine_of(open_checkpoint(str(tmp_path)), cache_tokens=80, draft=draft) as engine:
        found = run(engine, [Request(tuple(prompt), 40) for prompt in prompts])
        assert engine.statistics().preemptions > 0
    assert [each.token_ids for each in found] == [greedy_of(peer, each, 40) for each in prompts]


def test_a_shared_fp8_cache_is_read_with_its_owner_s_scales(tmp_path):
    write_checkpoint(tmp_path, "gemma4_text", **SMALL)
    file, found = tmp_path / "model.safetensors", []
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for scale in (1.0, 0.5):
        names = (f"model.layers.{i}.self_attn.{kind}_scale" for i in (0, 1) for kind in "kv")
        save_file(tensors | {name: torch.tensor([scale]) for name in names}, file)
        with LLM(tmp_path, device="cpu", kv_cache_dtype="fp8") as llm:
            found.append(llm.logits(PROMPT))
    # A power of 2 changes how fp8 rounds only the very smallest values.
    assert relative_error(*found) < 0.05


def test_the_unread_keys_and_values_of_a_sharing_layer_bring_no_warning(tmp_path, caplog):
    peer = write_checkpoint(tmp_path, "gemma4_text")
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    names = (f"model.layers.2.self_attn.{each}.weight" for each in ("k_proj", "v_proj", "k_norm"))
    save_file(tensors | {name: torch.ones(2) for name in names}, tmp_path / "model.safetensors")
    assert_is(tmp_path, peer)
    assert "no use for" not in caplog.text


def test_a_quantized_checkpoint_keeps_its_two_embeddings_plain(tmp_path):
    peer = write_compressed(
        tmp_path, [{"weights": INT8 | ROWS}], family="gemma4_text", enable_moe_block=False
    )
    assert_gives(tmp_path, logits_of(peer, PROMPT))
    codes = codes_of(tmp_path)
    assert codes["per_layer_embedding.projection"] == codes["layers.1.qkv"] == "int8"
    assert "per_layer_embedding.table" not in codes


@SLOW
def test_the_dry_run_keeps_the_layers_whose_caches_others_read(tmp_path):
    layers = {"num_hidden_layers": 11, "layer_types": [SLIDING, FULL, *DEEP["layer_types"]]}
    write_checkpoint(tmp_path, "gemma4_text", **DEEP | layers)
    report = check_dry(open_checkpoint(str(tmp_path)), 3, resolve_options("eager", "cpu"))
    assert not report.findings
    assert "2 of the 11 layers repeat the 9 that ran" in report.coverage.trusted


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers = 3"),
        ({"num_kv_shared_layers": -1}, "num_kv_shared_layers = -1"),
        ({"per_layer_config": {"1": {"sliding_window": 3}}}, "per_layer_config"),
        ({"per_layer_config": {"1": {"head_dim": 10}}}, "per_layer_config does not suit"),
        ({"per_layer_config": {"1": {"head_dim": 10**12}}}, "the most is 65536"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input = 100"),
        ({"hidden_size_per_layer_input": 8}, "see hidden_size_per_layer_input"),
        ({"final_logit_softcapping": 0.0}, "final_logit_softcapping = 0.0"),
        ({"top_k_experts": 6}, "top_k_experts = 6, but only 5 experts"),
    ],
)
def test_what_cannot_run_is_named(fields, words, tmp_path):
    write_checkpoint(tmp_path, "gemma4_text")
    edit(tmp_path / "config.json", **fields)
    with pytest.raises(InputError, match=words):
        LLM(tmp_path, device="cpu")
