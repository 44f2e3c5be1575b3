"""The names of a text model's tensors and modules, inside and outside a multimodal wrapper.

The layers use the names of a plain text model. Weights, quantization rules and adapters may use
those of a wrapper, and all of them are translated here.
"""

import re
from collections.abc import Collection, Iterable

# The encoders of images and sound, and the heads that predict further tokens.
_OUTSIDE = re.compile(
    r"(model\.)?(vision_tower|visual|multi_modal_projector|audio_tower|embed_vision|embed_audio"
    r"|mtp)\."
)
# Pairs of (the start of a name inside a wrapper, its start in a plain text model). The first is how
# transformers names it in memory, and the others are how older releases did and checkpoints may.
_WRAPPED = (
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head", "lm_head"),
)


def unwrapped(name: str) -> str | None:
    """The name in a plain text model, or None for something that is no part of the text model."""
    if _OUTSIDE.match(name):
        return None
    for inside, plain in _WRAPPED:
        if name.startswith(inside):
            return plain + name.removeprefix(inside)
    return name


def is_wrapped(name: str) -> bool:
    return unwrapped(name) not in (name, None)


def wrapped_names(name: str) -> list[str]:
    """The names that a part of a plain text model may have inside a wrapper."""
    return [
        inside + name.removeprefix(plain) for inside, plain in _WRAPPED if name.startswith(plain)
    ]


def wrapped_like(names: Iterable[str], examples: Collection[str]) -> dict[str, str]:
    """What each of a plain text model's `names` is in the model that the `examples` come from."""
    for inside, _ in _WRAPPED:
        if any(example.startswith(inside) for example in examples):
            # The older spellings go together, and begin with the same module.
            start = inside.partition(".")[0] + "."
            return {
                name: next((each for each in wrapped_names(name) if each.startswith(start)), name)
                for name in names
            }
    return {name: name for name in names}
