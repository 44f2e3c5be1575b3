"""Registers a function as a `graphfence::` op, which torch.compile calls and does not trace."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def custom_op(
    fake: Callable[..., Any], mutates: Sequence[str] = (), prefix: str = ""
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Like `torch.library.custom_op`, less the seconds that it spends on importing Dynamo."""

    def register(body: Callable[..., Any]) -> Callable[..., Any]:
        name = f"graphfence::{prefix}{body.__name__}"
        schema = torch.library.infer_schema(body, mutates_args=mutates)
        torch.library.define(name, schema, tags=[torch.Tag.needs_exact_strides])
        torch.library.impl(name, "default", body)
        torch.library.register_fake(name, fake)
        return getattr(torch.ops.graphfence, prefix + body.__name__).default

    return register


def returns_nothing(*_: object) -> None:
    """The fake of an op that only mutates."""
