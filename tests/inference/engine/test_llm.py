"""`graphfence.LLM`, as a script uses it."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoints import SMOL, greedy_of, logits_of, prompt_of, relative_error, write_checkpoint
from processes import children, ended
from torch._dynamo.utils import counters
from transformers import AutoModelForCausalLM, AutoTokenizer

from graphfence import LLM, InputError, RankError


@pytest.fixture(scope="module", params=[1, 2], ids=["in process", "workers"])
def micro(request):
    with LLM("random:micro", request.param, device="cpu") as llm:
        yield llm


def test_a_prompt_with_its_own_seed_draws_as_it_does_alone(micro):
    common = {"temperature": 1.0, "max_new_tokens": 8, "ignore_eos": True}
    alone = micro.generate("river", seed=7, **common).token_ids
    batch = micro.generate(["river"] * 3, settings=[{}, {}, {"seed": 7}], seed=7, **common)
    assert [output.token_ids == alone for output in batch] == [True, False, True]


def test_the_default_limit_fails_cut_json_and_notes_cut_text(micro, monkeypatch, caplog):
    monkeypatch.setattr("graphfence.inference.engine.settings.DEFAULT_NEW_TOKENS", 2)
    schema = {"const": "a long value"}
    with pytest.raises(InputError, match="prompt 2 of 2: the JSON was cut short") as raised:
        micro.generate(["a", "b"], settings=[{}, {"json_schema": schema}])
    assert raised.value.outputs[0].finish_reason == "length"
    assert "1 of the answers were cut short" in caplog.text
    with pytest.raises(InputError, match="the JSON was cut short"):
        list(micro.stream("a", json_schema=schema))
    assert micro.generate("a", json_schema=schema, max_new_tokens=2).finish_reason == "length"


def test_a_model_object_is_called_one():
    with pytest.raises(InputError, match=r"Linear object in memory.*save_pretrained"):
        LLM(torch.nn.Linear(1, 1))


def test_a_chat_equals_transformers_and_ends_at_the_end_token():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    question = "Reply with one word: yes or no?"
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    expected = greedy_of(
        AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), prompt, 40
    )
    assert expected[-1] == tokenizer.eos_token_id
    with LLM(SMOL, device="cpu") as llm:
        output = llm.generate(question, chat=True, max_new_tokens=40)
    assert (output.prompt_ids, output.token_ids) == (prompt, expected)
    assert output.text == tokenizer.decode(expected[:-1])


def test_a_prompt_of_several_chunks_and_a_short_one_after_it(tmp_path):
    peer, prompts = write_checkpoint(tmp_path, "qwen2"), [prompt_of(2100), prompt_of(7, seed=1)]
    with LLM(tmp_path, device="cpu") as llm:
        tokens = [output.token_ids for output in llm.generate(prompts, max_new_tokens=4)]
        logits = llm.logits(prompts)
    assert tokens == [greedy_of(peer, prompt, 4) for prompt in prompts]
    for found, prompt in zip(logits, prompts, strict=True):
        assert relative_error(found, logits_of(peer, prompt)) < 1e-4


def test_any_token_of_an_end_list_stops_it(tmp_path):
    expected = greedy_of(write_checkpoint(tmp_path, "llama"), [3], 8)
    write_checkpoint(tmp_path, "llama", eos_token_id=[130, expected[2]])
    with LLM(tmp_path, device="cpu") as llm:
        assert llm.generate([3]).token_ids == expected[: expected.index(expected[2]) + 1]
        assert llm.generate([3], max_new_tokens=8, ignore_eos=True).token_ids == expected


def test_weights_that_are_not_finite_are_reported(tmp_path):
    peer = write_checkpoint(tmp_path, "llama")
    peer.model.norm.weight.data[0] = torch.nan
    peer.save_pretrained(tmp_path)
    with LLM(tmp_path, device="cpu") as llm, pytest.raises(InputError, match="not finite"):
        llm.generate([3])


def test_new_lengths_do_not_compile_again(tmp_path):
    peer = write_checkpoint(tmp_path, "llama", num_hidden_layers=1)
    graphs = [counters["stats"]["unique_graphs"]]
    with LLM(tmp_path, device="cpu", mode="compile") as llm:
        for length in (5, 1, 17, 30, 70, 100, 255, 300, 600, 1100, 2047, 2500, 5):
            prompt = prompt_of(length)
            assert llm.generate(prompt, max_new_tokens=3).token_ids == greedy_of(peer, prompt, 3)
            graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] < graphs[1] == graphs[-1]


def test_text_ids_and_tensors_are_the_same_prompt(micro):
    expected = micro.generate("hé", max_new_tokens=4)
    assert expected.prompt_ids == [104, 195, 169]
    assert micro.generate(torch.tensor(expected.prompt_ids), max_new_tokens=4) == expected
    assert micro.generate(["hé", (104, 195, 169)], max_new_tokens=4) == [expected] * 2
    assert micro.logits("hé")[-1].argmax() == expected.token_ids[0]


def test_a_seed_repeats_and_no_seed_does_not(micro):
    drawn = [
        tuple(micro.generate("a", max_new_tokens=8, temperature=2, seed=seed).token_ids)
        for seed in (1, 1, 2, None, None)
    ]
    assert drawn[0] == drawn[1] and len(set(drawn)) == 4


def test_a_stream_is_the_text_of_generate(micro):
    settings = {"max_new_tokens": 40, "temperature": 1, "seed": 0}
    pieces = list(micro.stream("a", **settings))
    assert len(pieces) > 1 and "".join(pieces) == micro.generate("a", **settings).text


def test_a_stream_goes_on_after_another_request(micro):
    expected, stream = micro.generate("b", max_new_tokens=5), micro.stream("a", max_new_tokens=40)
    first = next(stream)
    assert micro.generate("b", max_new_tokens=5) == expected
    assert first + "".join(stream) == micro.generate("a", max_new_tokens=40).text


@pytest.mark.parametrize(
    ("prompt", "settings", "words"),
    [
        ("", {}, "a prompt is empty"),
        ([], {}, "a prompt is empty"),
        ("a" * 2048, {}, "context is 2048"),
        ([1000], {}, "outside the vocabulary"),
        ([-1], {}, "outside the vocabulary"),
        ([1.5], {}, "text or a list of token ids"),
        (None, {}, "text or a list of token ids"),
        ("\udcff", {}, "not UTF-8"),
        ("a", {"chat": True}, "no chat template"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens is 0"),
        ("a", {"temperature": float("nan")}, "temperature is nan"),
        ("a", {"top_p": 1.5}, "top_p is 1.5"),
        ("a", {"top_k": -2}, "top_k is -2"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_it_works_after_a_rejected_request(micro, prompt, settings, words):
    expected = micro.generate("b", max_new_tokens=2)
    with pytest.raises(InputError, match=words):
        micro.generate(prompt, **settings)
    assert micro.generate("b", max_new_tokens=2) == expected


def test_generation_ends_with_the_context_and_says_so(micro, caplog):
    assert len(micro.generate("a" * 2045, max_new_tokens=9).token_ids) == 3
    assert "room for 3 new tokens" in caplog.text


def test_threads_take_turns(micro):
    def answer(prompt):
        return micro.generate(prompt, max_new_tokens=6)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, "abcdef")) == list(map(answer, "abcdef"))


def test_a_rank_killed_between_requests_is_named_and_the_rest_end():
    before = children(os.getpid())
    with LLM("random:micro", 2, device="cpu") as llm:
        ranks = {pid: rank for pid, rank in children(os.getpid()).items() if pid not in before}
        os.kill(next(pid for pid, rank in ranks.items() if rank == 1), signal.SIGKILL)
        with pytest.raises(RankError, match="rank 1 failed first: it was killed by SIGKILL"):
            llm.generate("a")
        assert ended(ranks)
    with pytest.raises(InputError, match="is closed"):
        llm.generate("a")
