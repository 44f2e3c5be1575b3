"""Follows a sequence through a grammar, and says which tokens may come next."""

import functools
import json
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphfence.errors import InputError, one_line
from graphfence.inference.text.schemas import MAX_PROPERTIES, import_llguidance, unenforceable
from graphfence.inference.text.tokenizer import Tokenizer

# A request that passes these limits fails in the middle of its answer, so they are far above
# llguidance's defaults. A slow mask holds up only its own request: see `engine/masks.py`.
_LIMITS = {
    "max_items_in_row": 100 * MAX_PROPERTIES,
    "step_max_items": 2_000_000,
    "step_lexer_fuel": 20_000_000,
}


class Matcher:
    """One sequence's place in a grammar. A failure is raised as one of our errors."""

    def __init__(
        self, grammar: str, tokenizer: Tokenizer, vocabulary: int, end_tokens: tuple[int, ...]
    ) -> None:
        table = token_table(tokenizer, vocabulary)
        # A number has no closing bracket, so even with `ignore_eos` some token must end it.
        self.end_tokens = frozenset(end_tokens or table.eos_tokens)
        self._possible_ends = [t for t in {*self.end_tokens, *table.eos_tokens} if t < vocabulary]
        self.mask_bytes = (vocabulary + 31) // 32 * 4
        self._table_bytes = (table.vocab_size + 31) // 32 * 4
        self._matcher = _at_start(table, grammar).deep_copy()
        # llguidance's mask for the next token, once it is computed.
        self._mask: bytes | None = None
        self._check()

    @property
    def has_mask(self) -> bool:
        return self._mask is not None

    def compute_mask(self) -> None:
        """Does the work of `allowed` ahead of it. It releases the GIL, and raises no fault."""
        if self._mask is None:
            self._mask = self._matcher.compute_bitmask()

    def allowed(self) -> bytes:
        """The next token's mask: token t is bit t % 8 of byte t // 8."""
        self.compute_mask()
        self._check()
        assert self._mask is not None
        mask = bytearray(self._mask[: self.mask_bytes].ljust(self.mask_bytes, b"\0"))
        # The shared table knows only the tokenizer's end token, and not this request's.
        may_end = self._matcher.is_accepting()
        for token in self._possible_ends:
            mask[token // 8] &= ~(1 << token % 8)
            mask[token // 8] |= (may_end and token in self.end_tokens) << token % 8
        return bytes(mask)

    def add(self, token: int) -> bool:
        """Takes the next token, and returns whether the text is complete and cannot go on."""
        self._mask = None
        if token in self.end_tokens and self._matcher.is_accepting():
            return True
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise unenforceable(self._matcher.get_error())


def compute_masks(executor: Any, matchers: Sequence[Matcher]) -> None:
    """`compute_mask` for matchers of one tokenizer, in parallel on an `LLExecutor`."""
    size = matchers[0]._table_bytes
    masks = np.empty((len(matchers), size // 4), np.int32)
    places = [(each._matcher, row) for row, each in enumerate(matchers)]
    executor.unsafe_compute_mask_ptr(places, masks.ctypes.data, size, len(matchers))
    for matcher, mask in zip(matchers, masks, strict=True):
        matcher._mask = mask.tobytes()


@functools.lru_cache(maxsize=8)
def _at_start(table: Any, grammar: str) -> Any:
    """A matcher to copy, since a large grammar takes a second to compile."""
    llguidance = import_llguidance()
    limits = llguidance.LLParserLimits(**_LIMITS, verbose_errors=False)
    matcher = llguidance.LLMatcher(table, grammar, log_level=0, limits=limits)
    # This finds early faults now, and the copies inherit the lexer states that it builds.
    matcher.compute_bitmask()
    return matcher


@functools.lru_cache(maxsize=4)
def token_table(tokenizer: Tokenizer, vocabulary: int) -> Any:
    """llguidance's view of a tokenizer. It takes a second to make, so all requests share it."""
    llguidance = import_llguidance()
    if tokenizer.pretrained is None:
        return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_ByteTable()))
    try:
        if tokenizer.backend is None:
            raise ValueError("it has no tokenizer.json")
        return llguidance.LLTokenizer(
            json.dumps(_with_unspellable_markup(json.loads(tokenizer.backend.to_str()))),
            n_vocab=max(vocabulary, len(tokenizer.pretrained)),
            eos_token=tokenizer.pretrained.eos_token_id,
        )
    except ValueError as error:
        raise InputError(f"llguidance cannot read this tokenizer: {one_line(error)}") from error


def _with_unspellable_markup(description: dict[str, Any]) -> dict[str, Any]:
    """Gives secret names to the added tokens that are markup.

    llguidance tokenizes a grammar's fixed text to choose its tokens. If that text spelt a special
    token it would choose that token, which no text in a grammar matches. Grammars name markers by
    their ids, so they do not need the spellings.
    """
    secret, model, names = secrets.token_hex(8), description["model"], {}
    for entry in description["added_tokens"]:
        text = entry["content"]
        if entry["special"] or text[:1] + text[-1:] in ("<>", "[]"):
            names[text] = entry["content"] = f"<{secret}{entry['id']}>"
            entry["special"] = True
    if isinstance(model["vocab"], dict):
        model["vocab"] = {names.get(word, word): token for word, token in model["vocab"].items()}
    else:
        model["vocab"] = [[names.get(word, word), score] for word, score in model["vocab"]]
    if "merges" in model:
        model["merges"] = [
            pair for pair in model["merges"] if names.keys().isdisjoint((*pair, "".join(pair)))
        ]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    return {**description, "padding": None, "truncation": None, "post_processor": None}


class _ByteTable:
    """A `random:` model's tokenizer in llguidance's terms, which require an end token."""

    bos_token_id = None
    eos_token_id = 256
    special_token_ids = (256,)
    tokens = (*(bytes([value]) for value in range(256)), b"<end>")

    def __call__(self, text: bytes) -> list[int]:
        return list(text)
