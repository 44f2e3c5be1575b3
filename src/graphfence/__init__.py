"""Tensor-parallel inference that gives eager's answer, and a checker for collective races."""

import importlib
from typing import Any

from graphfence.errors import GraphfenceError, InputError, RankError

# Resolved on first use, so that importing graphfence does not import torch.
_HOMES = {
    "LLM": "graphfence.inference.engine.llm",
    "checking": "graphfence.checker.runs.checking",
    "assert_parity": "graphfence.parity.modules",
    "parallelize": "graphfence.sharding.parallelize",
    "ColumnParallelLinear": "graphfence.sharding.layers",
    "RowParallelLinear": "graphfence.sharding.layers",
    "VocabParallelEmbedding": "graphfence.sharding.layers",
}

__all__ = ["GraphfenceError", "InputError", "RankError", *_HOMES]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'graphfence' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
