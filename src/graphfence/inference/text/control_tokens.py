"""Keeps the text of a conversation from becoming control tokens.

A chat template joins its own markup and the messages into one string, in which a tokenizer cannot
tell them apart. So before the template runs, each bracket in a message is replaced by a stand-in
character. Whatever still spells a control token in the rendered text was written by the template.
This also holds when a template cuts or joins messages, which could assemble a spelling from parts.
"""

import functools
import json
import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.text.tokenizer import Tokenizer

_BRACKETS = "<>[]"
_BRACKETED = re.compile(r"<.+>|\[.+\]")
# Rare ideographs. They are printable and have no case, so `repr` and Jinja's filters keep them.
_STAND_INS = range(0x20000, 0x2A6D0)
_ESCAPED_STAND_IN = re.compile(r"\\u(d8[4-6][0-9a-f])\\+u(d[c-f][0-9a-f]{2})")
# Templates look these up in a tool's definition, so they must stay as they are.
_TOOL_KEYS = {"type", "function", "name", "description", "parameters", "properties", "required"}


class ControlTokens:
    """The tokens that give a conversation its structure.

    They are the special tokens, and the other added tokens that the template or the chat format
    uses. `markers` are those of the latter that mark reasoning and tools, and not turns: system and
    assistant messages may write them, since they teach and use that markup.
    """

    def __init__(
        self, tokenizer: Tokenizer, *, template: str, plain_turns: str, markup: Collection[str]
    ) -> None:
        """`plain_turns` is a rendered conversation without tools, and `markup` is the format's."""
        self._tokenizer, special = tokenizer, tokenizer.special_tokens
        used = {
            text: token
            for text, token in tokenizer.added_tokens.items()
            if _BRACKETED.fullmatch(text)
            and (text in markup or text in template or text in plain_turns)
        }
        self.ids = {**used, **special}
        self.markers = {text for text in used if text not in plain_turns} | set(markup)
        self.markers -= special.keys()
        self._id_set = frozenset(self.ids.values())
        self._spelling = any_of(self.ids)
        self.without_brackets = [text for text in self.ids if not set(text) & set(_BRACKETS)]
        # Some templates write each unknown key of a schema as <key> and </key>.
        self.tag_names = {
            name for text in self.ids if text[0] + text[-1] == "<>" for name in _tag_names(text)
        } - _TOOL_KEYS

    def encode(self, rendered: str, shield: "Shield") -> list[int]:
        """Tokenizes a rendered conversation whose messages `shield` has hidden."""
        tokens = self._tokenizer.encode(shield.reveal(rendered), adds_special_tokens=False)
        written = [self.ids[text] for text in self._spelling.findall(rendered)]
        if list(filter(self._id_set.__contains__, tokens)) == written:
            return tokens
        if self._tokenizer.backend is None:
            raise InputError(
                "a message spells a control token, and this tokenizer cannot keep it as text: "
                "leave it out, or add the checkpoint's tokenizer.json"
            )
        aliased = self._aliased
        text = self._spelling.sub(lambda found: aliased.aliases[found[0]], rendered)
        return aliased.encode(shield.reveal(text))

    @functools.cached_property
    def _aliased(self) -> "_AliasedTokenizer":
        return _AliasedTokenizer(self._tokenizer, self.ids)


class Shield:
    """Hides and reveals the brackets of one conversation."""

    def __init__(self, control: ControlTokens, everything: str) -> None:
        """`everything` holds all text of the conversation, so that no stand-in occurs in it."""
        self._control, self._stand_ins = control, dict[str, str]()
        taken = set() if everything.isascii() else set(everything)
        escaped = set(_ESCAPED_STAND_IN.findall(everything))
        taken |= {bytes.fromhex(high + low).decode("utf-16-be") for high, low in escaped}
        self._free = (chr(code) for code in _STAND_INS if chr(code) not in taken)

    def hide(self, value: Any, *, in_tool: bool = False) -> Any:
        """Hides every string in a JSON value, keys included."""
        if isinstance(value, str):
            if in_tool and value in self._control.tag_names:
                value = value[:-1] + self._stand_in(value[-1])
            return self._hide_text(value)
        if isinstance(value, Mapping):
            return {
                self.hide(key, in_tool=in_tool): self.hide(item, in_tool=in_tool)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self.hide(item, in_tool=in_tool) for item in value]
        return value

    def hide_except(self, text: str, markers: Iterable[str]) -> str:
        text = self._hide_text(text)
        for marker in markers:
            text = text.replace(self._hide_text(marker), marker)
        return text

    def reveal(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            # A template may write JSON in ASCII.
            text = text.replace(json.dumps(stand_in)[1:-1], json.dumps(character)[1:-1])
            text = text.replace(stand_in, character)
        return text

    def _hide_text(self, text: str) -> str:
        for bracket in _BRACKETS:
            if bracket in text:
                text = text.replace(bracket, self._stand_in(bracket))
        for spelling in self._control.without_brackets:
            if spelling in text:
                text = text.replace(spelling, self._stand_in(spelling[0]) + spelling[1:])
        return text

    def _stand_in(self, character: str) -> str:
        if character not in self._stand_ins:
            if (free := next(self._free, None)) is None:
                raise InputError("the conversation holds all of CJK Extension B: leave some out")
            self._stand_ins[character] = free
        return self._stand_ins[character]


class _AliasedTokenizer:
    """The same tokenizer, in which each control token is spelt as a secret alias."""

    def __init__(self, tokenizer: Tokenizer, control: Mapping[str, int]) -> None:
        import tokenizers

        source, secret = tokenizer.backend, secrets.randbits(128)
        self.aliases = {text: f"<{secret}{token}>" for text, token in control.items()}
        # The vocabulary is shared, not copied.
        self._backend = backend = tokenizers.Tokenizer(source.model)
        backend.normalizer, backend.pre_tokenizer = source.normalizer, source.pre_tokenizer
        added = {
            token: tokenizers.AddedToken(
                self.aliases.get(entry.content, entry.content),
                single_word=entry.single_word,
                lstrip=entry.lstrip,
                rstrip=entry.rstrip,
                normalized=entry.normalized,
            )
            for token, entry in source.get_added_tokens_decoder().items()
        }
        backend.add_tokens(list(added.values()))
        unknown = getattr(source.model, "unk_token", tokenizer.pretrained.unk_token)
        # A control token may also be a word of the vocabulary, which ordinary text could reach.
        self._original: dict[Any, list[int]] = {
            token: [piece.id for letter in text for piece in source.model.tokenize(letter)]
            for text, token in control.items()
            if source.model.token_to_id(text) == token and text != unknown
        }
        self._original |= {backend.token_to_id(each.content): [t] for t, each in added.items()}

    def encode(self, text: str) -> list[int]:
        # The batch call is the one that releases the GIL.
        [encoding] = self._backend.encode_batch([text], add_special_tokens=False)
        return [each for token in encoding.ids for each in self._original.get(token, (token,))]


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches any of the texts, and the longest of those that start at the same place."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _tag_names(tag: str) -> set[str]:
    return {tag[1:-1], tag[1:-1].removeprefix("/")} - {""}
