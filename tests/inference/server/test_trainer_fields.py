"""The fields that vLLM's clients send for training, against the real server."""

import pytest
import torch
from chat_models import byte_tokenizer
from checkpoints import greedy_of, logits_of, prompt_of, write_checkpoint, write_tokenizer
from serving import KEY, client_of, post, served

from graphfence.inference.engine.generation import Generation
from graphfence.inference.scheduling.request import Request
from graphfence.inference.text.formats.detect import chat_format

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
HELLO = [{"role": "user", "content": "be good"}]
PROMPT = prompt_of(40)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    peer = write_checkpoint(folder, "llama")
    tokenizer = write_tokenizer(folder, chat_template=TEMPLATE)
    with served(str(folder), "--ranks=2", "--device=cpu", "--cache-tokens=1024") as server:
        server.peer, server.tokenizer, server.client = peer, tokenizer, client_of(server.url, KEY)
        server.chat_prompt = tokenizer.apply_chat_template(HELLO)["input_ids"]
        yield server


def complete(server, stream=False, **fields):
    done = server.client.completions.create(
        model=None, prompt=PROMPT, max_tokens=6, stream=stream, extra_body=fields
    )
    return [chunk.model_dump() for chunk in done] if stream else done.model_dump()


def chat(server, stream=False, **fields):
    done = server.client.chat.completions.create(
        model=None, messages=HELLO, max_tokens=6, stream=stream, extra_body=fields
    )
    return [chunk.model_dump() for chunk in done] if stream else done.model_dump()


def test_token_ids_come_whole_or_in_the_chunks_of_a_stream(server):
    for ask, prompt in ((complete, PROMPT), (chat, server.chat_prompt)):
        for chunks in (
            [ask(server, return_token_ids=True)],
            ask(server, True, return_token_ids=True),
        ):
            choices = [chunk["choices"][0] for chunk in chunks]
            tokens = [token for choice in choices for token in choice["token_ids"]]
            assert tokens == greedy_of(server.peer, prompt, 6)
            first, *later = chunks if ask is chat else choices
            assert first["prompt_token_ids"] == prompt
            assert not any("prompt_token_ids" in each for each in later)
        assert "token_ids" not in str(ask(server))


def test_logprobs_name_tokens_by_their_ids(server):
    [choice] = complete(server, logprobs=2, return_tokens_as_token_ids=True)["choices"]
    tokens = greedy_of(server.peer, PROMPT, 6)
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in tokens]
    best = logits_of(server.peer, PROMPT)[-1].topk(2).indices.tolist()
    assert list(choice["logprobs"]["top_logprobs"][0]) == [f"token_id:{token}" for token in best]
    [choice] = chat(server, logprobs=True, return_tokens_as_token_ids=True)["choices"]
    tokens = greedy_of(server.peer, server.chat_prompt, 6)
    names = [each["token"] for each in choice["logprobs"]["content"]]
    assert names == [f"token_id:{token}" for token in tokens]


@pytest.mark.parametrize("count", [0, 3])
def test_prompt_logprobs_have_transformers_values_and_ranks(server, count):
    [choice] = complete(server, prompt_logprobs=count, temperature=0.5)["choices"]
    of_chat = chat(server, prompt_logprobs=count)
    assert choice["logprobs"] is None
    for answer, prompt in ((choice, PROMPT), (of_chat, server.chat_prompt)):
        first, *rest = answer["prompt_logprobs"]
        assert first is None
        rows = logits_of(server.peer, prompt)[:-1].log_softmax(1)
        for found, row, token in zip(rest, rows, prompt[1:], strict=True):
            order = row.argsort(descending=True).tolist()
            assert set(found) == {str(each) for each in (token, *order[:count])}
            for key, entry in found.items():
                assert entry["logprob"] == pytest.approx(row[int(key)].item(), abs=1e-4)
                assert entry["rank"] == order.index(int(key)) + 1


def test_the_minimum_length_stop_tokens_and_processed_logprobs(server):
    fields = {"logit_bias": {"77": 100}, "stop_token_ids": [77], "return_token_ids": True}
    fields |= {"min_tokens": 3, "logprobs": 0, "logprobs_mode": "processed"}
    [choice] = complete(server, **fields)["choices"]
    assert (choice["token_ids"].index(77), choice["finish_reason"]) == (3, "stop")
    assert choice["logprobs"]["token_logprobs"][-1] == 0


def test_special_tokens_show_if_asked_for_but_not_the_one_that_ends_the_text(server):
    for skips in (True, False):
        [choice] = complete(server, skip_special_tokens=skips, logit_bias={"1": 100})["choices"]
        assert choice["text"] == "<s>" * (0 if skips else 6)
        [choice] = chat(server, skip_special_tokens=skips, logit_bias={"1": 100})["choices"]
        assert choice["message"]["content"] == "<s>" * (0 if skips else 6)
    fields = {"logit_bias": {"1": 50, "2": 100}, "stop_token_ids": [2], "min_tokens": 2}
    [choice] = complete(server, skip_special_tokens=False, **fields)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("<s><s>", "stop")


def test_the_markers_of_a_call_show_if_no_call_is_parsed():
    markers = ["<tool_call>", "</tool_call>"]
    template = TEMPLATE + "{% if tools %}{{ tools | tojson }}<tool_call></tool_call>{% endif %}"
    tokenizer, text = byte_tokenizer(template, markers, added=()), "a<tool_call>b</tool_call>"
    for keeps, expected in ((True, text), (False, "ab")):
        tokens = tokenizer.encode(text)
        request = Request((0,), len(tokens), answer_start="fresh", keeps_special_tokens=keeps)
        generation = Generation(request, tokenizer, 300, chat_format(tokenizer).parser(request))
        for token in tokens:
            generation.add(token)
        assert generation.text == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"stop_token_ids": [131]},
        {"min_tokens": -1},
        {"prompt_logprobs": 21},
        {"logprobs_mode": "a"},
    ],
)
def test_a_bad_value_is_blamed_on_its_field(server, fields):
    status, body = post(f"{server.url}/v1/completions", {"prompt": "a", **fields})
    assert (status, body["error"]["param"]) == (400, next(iter(fields)))


@pytest.mark.slow
def test_trls_client_for_vllm_gets_rollouts_and_scores(server, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    module = pytest.importorskip("trl.generation.vllm_client")
    # The client needs vLLM itself only to send weights.
    monkeypatch.setattr(module, "is_vllm_available", lambda: True)
    client = module.VLLMClient(base_url=server.url)
    for found, prompt in (
        (client.generate([PROMPT], n=2, max_tokens=5), PROMPT),
        (client.chat([HELLO], n=2, max_tokens=5), server.chat_prompt),
    ):
        assert found["prompt_ids"] == [prompt] and len(found["completion_ids"]) == 2
        for tokens, logprobs in zip(found["completion_ids"], found["logprobs"], strict=True):
            rows = logits_of(server.peer, prompt + tokens)[-6:-1].log_softmax(1)
            expected = rows.gather(1, torch.tensor(tokens)[:, None])
            torch.testing.assert_close(torch.tensor(logprobs), expected, atol=1e-4, rtol=0)
    found = client.get_sequence_logprobs([PROMPT], [30], top_logprobs=4)
    best = logits_of(server.peer, PROMPT)[29:-1].topk(4).indices
    assert found["logprob_token_ids"] == [best.tolist()]
