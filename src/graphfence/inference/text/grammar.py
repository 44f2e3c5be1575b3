"""Which tokens a JSON schema allows next, through llguidance."""

import functools
import json
from collections.abc import Iterator, Mapping
from reprlib import repr as brief
from typing import Any

from graphfence.errors import GraphfenceError, InputError, one_line
from graphfence.inference.text.tokenizer import Tokenizer

MAX_SCHEMA_CHARACTERS = 200_000
# Of objects and lists in the schema's own JSON.
MAX_SCHEMA_DEPTH = 64
# llguidance follows references by recursion, and at about twice this the process dies of it.
MAX_REFERENCE_DEPTH = 1000
# Of one object. The time to compile grows with their square.
MAX_PROPERTIES = 1000
_NESTED = (Mapping, list, tuple)
# Free whitespace lets a model that has lost its way fill its whole limit with it.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Else only control characters may be escaped, and a model that has begun \u00f8 must write one.
_ESCAPES = {"json_allow_general_unicode_escapes": True}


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


def joined_grammar(rules: Mapping[str, str], parts: Mapping[str, str]) -> str:
    """Of rules in Lark's syntax, where `@name` stands for one of `parts`."""
    lark = "\n".join(f"{name}: {rule}" for name, rule in rules.items())
    grammars = [{**json.loads(part)["grammars"][0], "name": name} for name, part in parts.items()]
    return json.dumps({"grammars": [{"lark_grammar": lark}, *grammars]})


class Matcher:
    """One sequence's place in a grammar. A failure is raised as one of our errors."""

    def __init__(
        self, grammar: str, tokenizer: Tokenizer, vocabulary: int, end_tokens: tuple[int, ...]
    ) -> None:
        table = token_table(tokenizer, vocabulary)
        # A number has no closing bracket, so even with `ignore_eos` some token must end it.
        self.end_tokens = frozenset(end_tokens or table.eos_tokens)
        self._marked = [t for t in {*self.end_tokens, *table.eos_tokens} if t < vocabulary]
        self._bytes = (vocabulary + 31) // 32 * 4
        self._matcher = _at_start(table, grammar).deep_copy()
        self._check()

    def allowed(self) -> bytes:
        mask = bytearray(self._matcher.compute_bitmask()[: self._bytes].ljust(self._bytes, b"\0"))
        self._check()
        # The table takes long to make, so all requests share it, whatever their end tokens.
        may_end = self._matcher.is_accepting()
        for token in self._marked:
            mask[token // 8] &= ~(1 << token % 8)
            mask[token // 8] |= (may_end and token in self.end_tokens) << token % 8
        return bytes(mask)

    def add(self, token: int) -> bool:
        """Whether nothing can follow."""
        if token in self.end_tokens and self._matcher.is_accepting():
            return True
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _unenforceable(self._matcher.get_error())


def _refuse_large(schema: Any) -> None:
    references: list[tuple[str, int]] = []
    rebased = False
    for depth, node in _objects(schema):
        for name in ("properties", "required"):
            if isinstance(names := node.get(name), _NESTED) and len(names) > MAX_PROPERTIES:
                raise InputError(
                    f"json_schema has an object of {len(names):,} properties, "
                    f"but the limit is {MAX_PROPERTIES:,}"
                )
        if isinstance(node.get("$ref"), str):
            references.append((node["$ref"], depth))
        rebased |= depth > 1 and any(isinstance(node.get(name), str) for name in ("$id", "id"))
    # A path meets each target once. Below an `$id`, the same words may name another target.
    deepest = references if rebased else dict(references).items()
    if sum(depth for _, depth in deepest) > MAX_REFERENCE_DEPTH:
        raise InputError(
            f"json_schema's $refs may lead more than {MAX_REFERENCE_DEPTH:,} deep: "
            "use fewer definitions"
        )


def _objects(schema: Any) -> Iterator[tuple[int, Mapping[Any, Any]]]:
    """Each with its depth, the shallow ones first."""
    level, count = [schema], 0
    for depth in range(1, MAX_SCHEMA_DEPTH + 1):
        count += sum(map(len, level))
        if count > MAX_SCHEMA_CHARACTERS:
            raise _too_large()
        yield from ((depth, node) for node in level if isinstance(node, Mapping))
        inside = (node.values() if isinstance(node, Mapping) else node for node in level)
        level = [item for items in inside for item in items if isinstance(item, _NESTED)]
    if level:
        raise InputError(f"json_schema is nested more than {MAX_SCHEMA_DEPTH} deep: flatten it")


@functools.lru_cache(maxsize=32)
def _compile(schema: str) -> str:
    matcher = _llguidance().LLMatcher
    try:
        grammar = matcher.grammar_from_json_schema(schema, overrides=_LAYOUT | _ESCAPES)
    except ValueError as error:
        raise _unenforceable(error) from error
    # A warning tells of a keyword that would be enforced only in part.
    _, complaints = matcher.validate_grammar_with_warnings(grammar)
    if complaints:
        raise _unenforceable(complaints[0])
    return grammar


@functools.lru_cache(maxsize=8)
def _at_start(table: Any, grammar: str) -> Any:
    """Kept to be copied, since a large grammar takes a second to compile."""
    llguidance = _llguidance()
    limits = llguidance.LLParserLimits(verbose_errors=False)
    return llguidance.LLMatcher(table, grammar, log_level=0, limits=limits)


@functools.lru_cache(maxsize=4)
def token_table(tokenizer: Tokenizer, vocabulary: int) -> Any:
    llguidance = _llguidance()
    if tokenizer.pretrained is None:
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_ByteTable()))
    from llguidance.hf import from_tokenizer

    size = max(vocabulary, len(tokenizer.pretrained))
    try:
        return from_tokenizer(tokenizer.pretrained, size)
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
    if "NoExtension" in str(reason):
        reason = "no text can complete it"
    if "coerce_one_of" in str(reason):
        reason = "the choices of a oneOf may overlap: write anyOf"
    return InputError(f"json_schema cannot be enforced: {one_line(reason)}")
