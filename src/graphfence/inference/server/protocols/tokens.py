"""`/tokenize` and `/detokenize`, with the fields that vLLM has for them."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field

from graphfence.inference.server.choices import chat_tokens
from graphfence.inference.server.errors import blaming, refusal
from graphfence.inference.server.protocols.base import Query
from graphfence.inference.server.protocols.bodies import (
    Many,
    RequestBody,
    parse_json,
    read_body,
    validate_body,
)
from graphfence.inference.server.protocols.chat_completions import ChatBody, ChatCompletions
from graphfence.inference.server.protocols.logprobs import token_label
from graphfence.inference.server.served import ServedModel
from graphfence.inference.text.tokenizer import check_prompt_text

MAX_DETOKENIZE_TOKENS = 2**20


class TokenizeTextBody(RequestBody):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(ChatBody):
    """All fields of a chat completion, so that a client can count the request that it will send."""

    # The chat template writes the special tokens itself.
    neutral_values: ClassVar = {**ChatBody.neutral_values, "add_special_tokens": False}

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    return_token_strs: bool = False


class Tokenize(Query):
    path = "/tokenize"
    field_names: ClassVar = ChatCompletions.field_names

    def __init__(self, model: ServedModel, data: bytes) -> None:
        fields = parse_json(data)
        self._model = model
        self._body: TokenizeTextBody | TokenizeChatBody
        if isinstance(fields, dict) and fields.get("messages") is not None:
            self._body = validate_body(TokenizeChatBody, fields)
        else:
            self._body = validate_body(TokenizeTextBody, fields)
        self.model_name = self._body.model

    def answer(self, context: int) -> dict[str, Any]:
        tokens, labels = self._tokens(), None
        if self._body.return_token_strs:
            label_of = {each: token_label(self._model.token_bytes(each)) for each in set(tokens)}
            labels = [label_of[token] for token in tokens]
        return {
            "count": len(tokens),
            "max_model_len": context,
            "tokens": tokens,
            "token_strs": labels,
        }

    def _tokens(self) -> list[int]:
        model, body = self._model, self._body
        if isinstance(body, TokenizeTextBody):
            with blaming("prompt"):
                check_prompt_text(body.prompt, model.checkpoint.spec.context)
            return model.tokenizer.encode(body.prompt, adds_special_tokens=body.add_special_tokens)
        chat = replace(body.chat_request(), continues=body.continue_final_message)
        if not body.add_generation_prompt:
            chat = replace(chat, variables={**chat.variables, "add_generation_prompt": False})
        return list(chat_tokens(model, chat))


class DetokenizeBody(RequestBody):
    tokens: Annotated[Many[Annotated[int, Field(ge=0)]], Field(max_length=MAX_DETOKENIZE_TOKENS)]


class Detokenize(Query):
    path = "/detokenize"

    def __init__(self, model: ServedModel, data: bytes) -> None:
        self._model, self._body = model, read_body(DetokenizeBody, data)
        self.model_name = self._body.model

    def answer(self, context: int) -> dict[str, Any]:
        tokens, vocabulary = self._body.tokens, self._model.checkpoint.spec.vocabulary
        if max(tokens, default=0) >= vocabulary:
            raise refusal("tokens", f"must be token ids from 0 to {vocabulary - 1}")
        return {"prompt": self._model.tokenizer.decode(tokens, keeps_special_tokens=True)}
