"""Which tokens a JSON schema allows next, through llguidance."""

import functools
import json
from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any

from graphfence.errors import GraphfenceError, InputError, one_line
from graphfence.inference.checkpoints.tokenizer import Tokenizer

MAX_SCHEMA_CHARACTERS = 200_000
# Of objects and lists in the schema's own JSON.
MAX_SCHEMA_DEPTH = 64
# Free whitespace lets a model that has lost its way fill its whole limit with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def schema_grammar(schema: Any) -> str:
    """The grammar of the JSON texts that fit the schema."""
    if not isinstance(schema, Mapping):
        raise InputError(f"json_schema is {brief(schema)}, but must be a dict or JSON object")
    _refuse_large(schema)
    # llguidance's own options there could tell it to skip what it cannot enforce.
    plain = {name: value for name, value in schema.items() if name != "x-guidance"}
    try:
        text = json.dumps(plain, allow_nan=False, ensure_ascii=False)
        text.encode()
    except (TypeError, ValueError) as error:
        raise InputError(f"json_schema is not JSON: {one_line(error)}") from error
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise _too_large()
    return _compile(text)


class Matcher:
    """One sequence's place in a grammar. A failure is raised as one of our errors."""

    def __init__(
        self, grammar: str, tokenizer: Tokenizer, vocabulary: int, end_tokens: tuple[int, ...]
    ) -> None:
        llguidance = _llguidance()
        table = _token_table(tokenizer, vocabulary, end_tokens)
        # Those that the mask allows where the text may end. Never none, unlike a request's.
        self.end_tokens = frozenset(table.eos_tokens)
        self._bytes = (vocabulary + 31) // 32 * 4
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._matcher = llguidance.LLMatcher(table, grammar, log_level=0, limits=limits)
        self._check()

    def allowed(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask[: self._bytes].ljust(self._bytes, b"\0")

    def add(self, token: int) -> bool:
        """Whether nothing can follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unenforceable(self._matcher.get_error())


def _refuse_large(schema: Any) -> None:
    level, count = [schema], 0
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        nested = [node for node in level if isinstance(node, Mapping | list | tuple)]
        if not nested:
            return
        count += sum(map(len, nested))
        if count > MAX_SCHEMA_CHARACTERS:
            raise _too_large()
        level = [
            item
            for node in nested
            for item in (node.values() if isinstance(node, Mapping) else node)
        ]
    raise InputError(f"json_schema is nested more than {MAX_SCHEMA_DEPTH} deep: flatten it")


@functools.lru_cache(maxsize=32)
def _compile(schema: str) -> str:
    matcher = _llguidance().LLMatcher
    try:
        grammar = matcher.grammar_from_json_schema(schema, overrides=_LAYOUT)
    except ValueError as error:
        raise _unenforceable(error) from error
    # A warning tells of a keyword that would be enforced only in part.
    _, complaints = matcher.validate_grammar_with_warnings(grammar)
    if complaints:
        raise _unenforceable(complaints[0])
    return grammar


@functools.lru_cache(maxsize=4)
def _token_table(tokenizer: Tokenizer, vocabulary: int, end_tokens: tuple[int, ...]) -> Any:
    llguidance = _llguidance()
    if tokenizer.pretrained is None:
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_ByteTable()))
    from llguidance.hf import from_tokenizer

    size = max(vocabulary, len(tokenizer.pretrained))
    try:
        return from_tokenizer(tokenizer.pretrained, size, list(end_tokens) or None)
    except ValueError as error:
        raise InputError(f"llguidance cannot read this tokenizer: {one_line(error)}") from error


class _ByteTable:
    """A `random:` model's tokenizer in llguidance's terms, which require an end token."""

    bos_token_id = None
    eos_token_id = 256
    special_token_ids = (256,)
    tokens = (*(bytes([value]) for value in range(256)), b"<end>")

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError as error:
        raise GraphfenceError("json_schema needs llguidance: pip install llguidance") from error
    return llguidance


def _too_large() -> InputError:
    return InputError(f"json_schema has more than {MAX_SCHEMA_CHARACTERS:,} characters: shorten it")


def _unenforceable(reason: object) -> InputError:
    if "coerce_one_of" in str(reason):
        reason = "the choices of a oneOf may overlap: write anyOf"
    return InputError(f"json_schema cannot be enforced: {one_line(reason)}")
