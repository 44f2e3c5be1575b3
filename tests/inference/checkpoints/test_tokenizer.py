import codecs
import functools
import shutil

import pytest
from checkpoints import SMOL
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.tokenizer import open_tokenizer, whole_characters


@functools.cache
def tokenizer_of(model):
    return open_tokenizer(open_checkpoint(model))


@pytest.mark.parametrize("model", [SMOL, "random:micro"])
@given(text=st.text(st.characters(categories=["L", "S", "Zs"], exclude_characters="\ufffd")))
@example(text="naïve 東京 🦊🦊 . end")
def test_streamed_pieces_cut_no_character(model, text):
    tokenizer = tokenizer_of(model)
    assert "".join(whole_characters(tokenizer, tokenizer.encode(text, chat=False))) == text


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "tokenizer.json"])
def test_a_file_may_be_saved_by_a_windows_editor(name, tmp_path):
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path)
    shutil.copy(open_checkpoint(SMOL).files.folder / "config.json", tmp_path)
    path = tmp_path / name
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    saved = open_tokenizer(open_checkpoint(str(tmp_path)))
    assert saved.encode("héllo", chat=True) == tokenizer_of(SMOL).encode("héllo", chat=True)


def test_a_character_comes_as_soon_as_it_is_whole():
    pieces = whole_characters(tokenizer_of("random:micro"), "a東b".encode() + b"\xe6")
    assert list(pieces) == ["a", "東", "b", "\ufffd"]
