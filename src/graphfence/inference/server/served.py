"""What the server knows of its model, worked out once."""

import logging
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.engine.settings import check_settings
from graphfence.inference.server.dialects import Dialect, find_dialect
from graphfence.inference.text.grammar import token_table
from graphfence.inference.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str
    created: int
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    dialect: Dialect | None
    added_tokens: Mapping[str, int]
    special_tokens: frozenset[int]
    special_text: re.Pattern[str]
    # llguidance's, which knows the bytes of a token that is part of a character.
    table: Any | None

    def token_bytes(self, token: int) -> bytes:
        if self.tokenizer.pretrained is None:
            return bytes([token % 256])
        if self.table is None:
            return self.tokenizer.decode([token], True).encode()
        return self.table.decode_bytes([token])


def served_model(checkpoint: Checkpoint, tokenizer: Tokenizer | None, name: str) -> ServedModel:
    if tokenizer is None:
        raise InputError(f"{checkpoint.name} has no tokenizer, and answers are text: add its files")
    # A fault in the generation config would else be laid on every request.
    check_settings(checkpoint, tokenizer, {})
    try:
        # It takes a second, in which no other thread runs, so no request should be first to ask.
        table = token_table(tokenizer, checkpoint.spec.vocabulary)
    except InputError as error:
        table = None
        log.warning("requests with a response_format or a forced call will be refused: %s", error)
    added = {} if tokenizer.pretrained is None else tokenizer.pretrained.get_added_vocab()
    dialect = find_dialect(tokenizer)
    if note := _shortcoming(dialect):
        log.warning(note)
    return ServedModel(
        name,
        int(time.time()),
        checkpoint,
        tokenizer,
        dialect,
        added,
        frozenset(tokenizer.special_tokens.values()),
        re.compile("|".join(map(re.escape, tokenizer.special_tokens))),
        table,
    )


def _shortcoming(dialect: Dialect | None) -> str | None:
    forced = 'A named or "required" tool_choice is enforced'
    if dialect is None:
        return "this model has no chat template, so it answers only /v1/completions"
    if dialect.harmony is not None:
        return None
    if not dialect.shows_tools:
        return (
            "this model's chat template ignores tools, so they are listed in the first message, "
            f"and tool calls that it writes in another format cannot be parsed. {forced}"
        )
    if dialect.calls is None and dialect.response_template is None:
        return f"this model's tool calls cannot be parsed, and come back as content. {forced}"
    return None
