"""`ServedModel`: the checkpoint, tokenizer and chat format, which are prepared once at start-up."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.engine.settings import check_settings
from graphfence.inference.text.formats.base import ChatFormat
from graphfence.inference.text.formats.detect import chat_format
from graphfence.inference.text.matcher import token_table
from graphfence.inference.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str
    created: int
    checkpoint: Checkpoint
    tokenizer: Tokenizer
    # None if the model has no chat template.
    chat_format: ChatFormat | None
    # The text of each added token, by its id.
    added_texts: Mapping[int, str]
    special_tokens: frozenset[int]
    # llguidance's table, which knows the bytes of a token that is only part of a character.
    table: Any | None

    def token_bytes(self, token: int) -> bytes:
        """A token's bytes. An id beyond the tokenizer, such as a padding row's, has none."""
        if self.tokenizer.pretrained is None:
            return bytes([token % 256])
        if token in self.added_texts:
            return self.added_texts[token].encode()
        if self.table is None or self.tokenizer.backend.id_to_token(token) is None:
            return self.tokenizer.decode([token], True).encode()
        return self.table.decode_bytes([token])


def served_model(checkpoint: Checkpoint, tokenizer: Tokenizer | None, name: str) -> ServedModel:
    if tokenizer is None:
        raise InputError(f"{checkpoint.name} has no tokenizer, and answers are text: add its files")
    # Check the generation config now, or its faults would be blamed on every request.
    check_settings(checkpoint, tokenizer, {})
    try:
        # Building the table holds the GIL for about a second, so it is done before any request.
        table = token_table(tokenizer, checkpoint.spec.vocabulary)
    except InputError as error:
        table = None
        log.warning("requests with a response_format or a forced call will be refused: %s", error)
    format = chat_format(tokenizer) if tokenizer.template_source else None
    if format is None:
        log.warning("this model has no chat template, so it answers only /v1/completions")
    elif format.shortcoming:
        log.warning(format.shortcoming)
    return ServedModel(
        name=name,
        created=int(time.time()),
        checkpoint=checkpoint,
        tokenizer=tokenizer,
        chat_format=format,
        added_texts={token: text for text, token in tokenizer.added_tokens.items()},
        special_tokens=frozenset(tokenizer.special_tokens.values()),
        table=table,
    )
