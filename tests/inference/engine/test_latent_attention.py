"""DeepSeek-V3 and its relatives, together with the engine's other features."""

from dataclasses import replace

import pytest
import torch
from checkpoints import edit, greedy_of, logits_of, prompt_of, relative_error, write_checkpoint
from exact_runs import Circumstances, alone
from inference.checkpoints.test_families import assert_is
from inference.engine.test_exact import requests_of, under
from inference.engine.test_families import assert_equals_transformers
from on_rank import serve_turns
from rank_pool import on_ranks
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from wrappers import WRAPPERS, write_wrapped

from graphfence import LLM, InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.scheduling.plan import STEP_TOKENS

SLOW = pytest.mark.slow


@SLOW
@pytest.mark.parametrize(
    "family", ["deepseek_v3", "glm4_moe", "glm4_moe_lite", "mistral3", "qwen3_vl", "qwen3_vl_moe"]
)
def test_a_conversation_gets_transformers_tokens_at_1_3_and_4_ranks(family, tmp_path):
    peer = (write_wrapped if family in WRAPPERS else write_checkpoint)(tmp_path, family)
    text, prompts, answers = [], [], []
    for turn in range(3):
        prompts.append(text + prompt_of(19, seed=turn))
        answers.append(greedy_of(peer, prompts[-1], 6))
        text = prompts[-1] + answers[-1]
    arguments = open_checkpoint(str(tmp_path)), prompts, 6
    everyone = [serve_turns(*arguments)]
    everyone += (
        each for ranks in (3, 4) for each in on_ranks(serve_turns, *arguments, ranks=ranks)
    )
    for outputs, _ in everyone:
        assert [each.token_ids for each in outputs] == answers
    if family in WRAPPERS:
        assert_equals_transformers(tmp_path, peer, (3, 4), prompts=prompts[:1])


@SLOW
def test_a_prompt_that_takes_two_steps(tmp_path):
    assert_is(tmp_path, write_checkpoint(tmp_path, "deepseek_v3"), prompt_of(STEP_TOKENS + 50))


@SLOW
@pytest.mark.parametrize(("dtype", "weights"), [("float32", None), ("bfloat16", "int4")])
def test_under_exact_drafts_preemption_and_prefill_give_a_decode_s_bits(dtype, weights, tmp_path):
    write_checkpoint(tmp_path, "deepseek_v3")
    checkpoint = open_checkpoint(str(tmp_path), weights=weights)
    requests = [replace(each, prompt=each.prompt[-14:], limit=40) for each in requests_of(0, 4)]
    given = Circumstances(1, dtype=dtype, cache_tokens=96, draft=str(tmp_path))
    drawn = alone(given, checkpoint, requests)
    [(found, statistics), *_] = under(given, checkpoint, requests, 3)
    assert found == drawn
    assert statistics.preemptions and statistics.kept_drafts
    texts = [
        replace(request, prompt=request.prompt + tuple(answer.tokens), limit=1, scores_prompt=True)
        for request, answer in zip(requests, drawn, strict=True)
    ]
    [(scored, _), *_] = under(Circumstances(dtype=dtype), checkpoint, texts, 4)
    for answer, text in zip(drawn, scored, strict=True):
        assert text.prompt_logprobs[-len(answer.tokens) :] == answer.logprobs


def write_as_published(folder, block=16):
    """Block fp8 with partial blocks, as in DeepSeek's 576 rows, and a layer that predicts ahead.

    Returns transformers' model with the dequantized weights.
    """
    write_checkpoint(folder, "deepseek_v3")
    plain = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    stored = dict(plain)
    for name in [name for name in plain if "_proj" in name and name.endswith("weight")]:
        rows, columns = plain[name].shape
        scales = torch.empty(-(-rows // block), -(-columns // block)).uniform_(0.002, 0.004)
        spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[:rows, :columns]
        stored[name] = (plain[name] / spread).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"], plain[name] = scales, stored[name].float() * spread
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    peer = AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    last = {name: each for name, each in stored.items() if ".layers.1." in name}
    stored |= {name.replace(".1.", ".2.", 1): each.clone() for name, each in last.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    stated = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [block, block]}
    fields = {"num_nextn_predict_layers": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    edit(folder / "config.json", ["head_dim", "qk_head_dim"], quantization_config=stated, **fields)
    return peer


def test_a_block_fp8_checkpoint_with_a_layer_for_prediction(tmp_path, caplog):
    peer, prompt = write_as_published(tmp_path), prompt_of(20)
    weights = find_weights(open_checkpoint(str(tmp_path)))
    matrices = weights.spec.matrices(weights.spec.shards(1)[0]).items()
    plain = {name for name, each in matrices if not weights.format_of(each, torch.float32)}
    assert {name.rpartition(".")[2] for name in plain} == {
        "embedding",
        "head",
        "latent_up",
        "router",
    }
    with LLM(tmp_path, device="cpu", activations="full") as llm:
        assert relative_error(llm.logits(prompt), logits_of(peer, prompt)) < 1e-4
    assert not [record for record in caplog.records if record.name.startswith("graphfence")]


@SLOW
def test_under_exact_fp8_activations_are_the_same_on_any_number_of_ranks(tmp_path):
    write_as_published(tmp_path)
    checkpoint, requests = open_checkpoint(str(tmp_path)), requests_of(0, 1)
    assert checkpoint.quantization.rounds_inputs
    for found, _ in under(Circumstances(), checkpoint, requests, 3):
        assert found == alone(Circumstances(), checkpoint, requests)


def test_the_cache_holds_only_the_latents():
    spec = open_checkpoint("random:glm-4.7-flash").spec
    assert spec.cache_bytes(spec.shards(4)[0], torch.bfloat16, 1) == 47 * (512 + 64) * 2
    with pytest.raises(InputError, match="--kv-cache-dtype fp8 is not supported with latent"):
        open_checkpoint("random:glm-4.7-flash", kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    "fields",
    [
        {"n_group": 5},
        {"topk_group": 4},
        {"num_experts_per_tok": 9},
        {"n_routed_experts": 10**12},
        {"n_routed_experts": 15},
        {"n_shared_experts": 1},
        {"q_lora_rank": 20},
        {"q_lora_rank": None},
        {"kv_lora_rank": 20},
        {"v_head_dim": 12},
        {"scoring_func": "softmax"},
    ],
    ids=str,
)
def test_a_field_that_cannot_be_applied_is_named(fields, tmp_path):
    write_checkpoint(tmp_path, "deepseek_v3")
    edit(tmp_path / "config.json", **fields)
    with pytest.raises(InputError, match=next(iter(fields))):
        LLM(tmp_path, device="cpu")
