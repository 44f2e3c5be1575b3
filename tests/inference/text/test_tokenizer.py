import base64
import codecs
import copy
import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkpoints import SMOL, write_config, write_tokenizer
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from graphfence import InputError
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.server.served import served_model
from graphfence.inference.text.chat import ChatRequest, Message
from graphfence.inference.text.formats.detect import chat_format
from graphfence.inference.text.tokenizer import open_tokenizer

HELLO = [{"role": "user", "content": "héllo"}]


@functools.cache
def tokenizer_of(model):
    return open_tokenizer(open_checkpoint(str(model)))


def chat_tokens(tokenizer, variables):
    chat = ChatRequest((Message(**HELLO[0]),), variables=variables)
    return list(chat_format(tokenizer).encode(chat, context=100).tokens)


def pieces(stream, tokens):
    return [*map(stream.add, tokens), stream.rest()]


@pytest.fixture(scope="module")
def spaced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("spaced")
    write_config(folder)
    write_tokenizer(folder)
    return tokenizer_of(folder), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("model", [SMOL, "random:micro"])
@given(text=st.text(st.characters(categories=["L", "S", "Zs"], exclude_characters="\ufffd")))
@example(text="naïve 東京 🦊🦊 . end")
def test_streamed_pieces_cut_no_character(model, text):
    tokenizer = tokenizer_of(model)
    assert "".join(pieces(tokenizer.stream(), tokenizer.encode(text))) == text


def test_a_character_comes_as_soon_as_it_is_whole():
    found = pieces(tokenizer_of("random:micro").stream(), "a東b".encode() + b"\xe6")
    assert found == ["a", "", "", "東", "b", "", "\ufffd"]


@given(tokens=st.lists(st.integers(0, 119) | st.integers(0, 3), max_size=12), keeps=st.booleans())
def test_a_stream_keeps_the_spaces_between_words(spaced, tokens, keeps):
    ours, peer = spaced
    expected = peer.decode(tokens, skip_special_tokens=not keeps)
    assert "".join(pieces(ours.stream(keeps), tokens)) == expected
    without_rust = copy.copy(ours)
    without_rust.backend = None
    assert "".join(pieces(without_rust.stream(keeps), tokens)) == expected


def test_a_stream_goes_on_after_a_stray_byte(spaced):
    ours, peer = spaced
    tokens = peer.convert_tokens_to_ids(["a", "<0x0A>", "<0xE6>", "▁b", "▁c"])
    assert "".join(pieces(ours.stream(), tokens)) == "a\n\ufffd b c"


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "tokenizer.json"])
def test_a_file_may_be_saved_by_a_windows_editor(name, tmp_path):
    tokenizer_of(SMOL).pretrained.save_pretrained(tmp_path)
    shutil.copy(open_checkpoint(SMOL).files.folder / "config.json", tmp_path)
    path = tmp_path / name
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    saved = open_tokenizer(open_checkpoint(str(tmp_path)))
    assert chat_tokens(saved, {}) == chat_tokens(tokenizer_of(SMOL), {})


def test_the_class_is_chosen_by_the_name_as_transformers_does(tmp_path, monkeypatch):
    """The class that the config names would rebuild the tokenizer, and drop its normalizer."""
    from tokenizers.normalizers import Lowercase

    monkeypatch.chdir(tmp_path)
    name = "deepseek-ai/DeepSeek-R1-Distill-Llama-8B"
    write_config(name)
    write_tokenizer(name)
    stored = Tokenizer.from_file(f"{name}/tokenizer.json")
    stored.normalizer = Lowercase()
    stored.save(f"{name}/tokenizer.json")
    shutil.copytree(name, "renamed")
    expected = [AutoTokenizer.from_pretrained(at).encode("AB ba") for at in (name, "renamed")]
    assert expected[0] != expected[1]
    assert [tokenizer_of(at).encode("AB ba") for at in (name, "renamed")] == expected


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_tools_choose_their_own_template(mark, tmp_path):
    write_config(tmp_path)
    write_tokenizer(tmp_path, chat_template={"default": "plain", "tool_use": "{{ tools[0].a }}"})
    path = tmp_path / "additional_chat_templates" / "tool_use.jinja"
    path.write_bytes(mark + path.read_bytes())
    assert tokenizer_of(tmp_path).render(HELLO, {}) == "plain"
    assert tokenizer_of(tmp_path).render(HELLO, {"tools": [{"a": "tool"}]}) == "tool"


def test_a_lone_tekken_file_is_a_tokenizer(tmp_path):
    write_config(tmp_path, "mistral", vocab_size=300)
    words = [bytes([value]) for value in range(256)] + [b"ab"]
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_num_special_tokens": 3, "version": "v7"},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(word).decode()}
            for rank, word in enumerate(words)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(["<unk>", "<s>", "</s>"])
        ],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    found = tokenizer_of(tmp_path).encode("abc")
    assert found == [1, 3 + 256, 3 + ord("c")]


@pytest.mark.parametrize("with_tokenizer_json", [False, True])
def test_tekken_has_mistral_commons_tokens_and_can_be_served(with_tokenizer_json, tmp_path):
    mistral = pytest.importorskip("mistral_common.tokens.tokenizers.mistral")
    from transformers.integrations.mistral import convert_tekken_tokenizer

    write_config(tmp_path, "mistral", vocab_size=3000)
    tekken = tmp_path / "tekken.json"
    real = json.loads((mistral.MistralTokenizer._data_path() / "tekken_240718.json").read_bytes())
    real["config"] |= {"num_vocab_tokens": 2000, "default_vocab_size": 3000}
    tekken.write_text(json.dumps({**real, "vocab": real["vocab"][:2000]}))
    if with_tokenizer_json:
        convert_tekken_tokenizer(str(tekken)).save_pretrained(tmp_path)
    peer, ours = AutoTokenizer.from_pretrained(tmp_path), tokenizer_of(tmp_path)
    assert type(peer).__name__ == "MistralCommonBackend"
    text = "'The' HTTPServer costs 1234 €,\n\n  naïvely."
    assert ours.encode(text) == peer.encode(text)
    assert chat_tokens(ours, {}) == peer.apply_chat_template(HELLO)["input_ids"]
    served = served_model(open_checkpoint(str(tmp_path)), ours, "mistral")
    assert served.token_bytes(ours.encode("The")[-1]) == b"The"


def test_a_lone_sentencepiece_model_is_a_tokenizer(tmp_path):
    import sentencepiece

    write_config(tmp_path)
    text = "the river runs to the sea"
    with open(tmp_path / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text]), model_writer=file, model_type="bpe", vocab_size=24
        )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(text)
    assert tokenizer_of(tmp_path).encode(text)[-len(expected) :] == expected


@pytest.mark.parametrize(
    ("template", "variables", "words"),
    [
        ("{{ raise_exception('roles must\nalternate') }}", {}, "failed: roles must alternate$"),
        ("{% for %}", {}, "the chat template failed"),
        ("{{ 1 / 0 }}", {}, "failed: division by zero"),
        ("a", {"chat_template": "b"}, "cannot set chat_template"),
        (None, {}, "has no chat template"),
    ],
)
def test_a_template_that_fails_is_one_line(template, variables, words, tmp_path):
    write_config(tmp_path)
    write_tokenizer(tmp_path, chat_template=template)
    with pytest.raises(InputError, match=words):
        chat_tokens(tokenizer_of(tmp_path), variables)


def test_threads_share_one_whose_file_truncates(tmp_path):
    write_config(tmp_path)
    peer = write_tokenizer(tmp_path)
    stored = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    stored.enable_truncation(4)
    stored.save(str(tmp_path / "tokenizer.json"))
    ours, texts = tokenizer_of(tmp_path), [f"{letter}a ob " * 3000 for letter in "abcdefgh"]

    def there_and_back(text):
        return "".join(pieces(ours.stream(), ours.encode(text)))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(there_and_back, texts)) == texts
    assert ours.encode(texts[0]) == peer.encode(texts[0])


def test_a_cut_character_takes_no_whole_one_with_it(spaced):
    ours, peer = spaced
    tokens = peer.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in "東東".encode()[:5]])
    assert "".join(pieces(ours.stream(), tokens)) == "東\ufffd"


def test_a_stream_that_continues_a_text_keeps_its_first_space(spaced):
    ours, peer = spaced
    tokens = peer.convert_tokens_to_ids(["▁b", "▁c"])
    assert pieces(ours.stream(continues=True), tokens) == [" b", " c", ""]
