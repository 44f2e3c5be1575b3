"""A `random:NAME` model in transformers, for bench to compare with."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from graphfence.inference.checkpoints.seeded.weights import SeededWeights
from graphfence.inference.checkpoints.stored import Entry
from graphfence.inference.checkpoints.views import ExpertEntry, plain_entries
from graphfence.inference.models.spec import Spec

_ROWS_AT_ONCE = 2048


def seeded_peer(fields: dict[str, Any], spec: Spec, device: str, dtype: torch.dtype) -> Any:
    """The transformers model with the same weights. MXFP4 experts are held in `dtype` there."""
    from transformers import AutoConfig, AutoModelForCausalLM

    plain = {name: value for name, value in fields.items() if name != "quantization_config"}
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**plain), dtype=dtype)
    weights, held = SeededWeights.of(spec), dict(model.named_parameters())
    # A buffer that checkpoints store, such as a router's correction bias, is a weight to us.
    saved = model.state_dict()
    held |= {name: each for name, each in model.named_buffers() if name in saved}
    entries = {name: Entry(Path(), name, tuple(each.shape), "") for name, each in held.items()}
    for name, entry in plain_entries(entries, spec).items():
        whole = held[entry.name].data
        _fill(entry.within(whole) if isinstance(entry, ExpertEntry) else whole, name, weights)
    return model.eval()


def _fill(out: Tensor, name: str, weights: SeededWeights) -> None:
    shape = tuple(out.shape)
    for start in range(0, shape[0], _ROWS_AT_ONCE):
        rows = range(shape[0])[start : start + _ROWS_AT_ONCE]
        weights.read_into(out[start : rows.stop], name, shape, (rows, *map(range, shape[1:])))
