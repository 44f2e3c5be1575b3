"""Each field of a checkpoint's generation config is applied, is harmless, or is refused."""

import functools
import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from reprlib import repr as brief
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_APPLIED = frozenset(
    """
    do_sample eos_token_id max_new_tokens min_new_tokens min_p repetition_penalty stop_strings
    suppress_tokens temperature top_k top_p
    """.split()  # noqa: SIM905
)
# These change no token. They are bookkeeping, concern speed or extra outputs, or only tune a method
# that is itself refused. `max_length` gives way to our own default for `max_new_tokens`.
_HARMLESS = frozenset(
    """
    transformers_version bos_token_id pad_token_id decoder_start_token_id renormalize_logits
    max_length cache_implementation
    use_cache cache_config max_cache_len compile_config disable_compile prefill_chunk_size
    continuous_batching_config low_memory early_stopping length_penalty
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    max_matching_ngram_size assistant_lookbehind target_lookbehind
    """.split()  # noqa: SIM905
)
# The values that do nothing, for the fields where those are not 0, false or empty.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "min_length": (0, 1),
    "num_beams": (1,),
    "num_beam_groups": (1,),
    "num_return_sequences": (1,),
    "typical_p": (1,),
    "guidance_scale": (1,),
    "encoder_repetition_penalty": (1,),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
}
_ONLY_WHEN_SAMPLING = frozenset(["typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"])


def refuse_unapplied(config: Mapping[str, Any], draws: bool) -> None:
    """Refuses a request to which transformers would apply a field that we do not.

    `draws` says whether the request samples, since some fields do nothing in greedy decoding.
    """
    fields = [name for name in _uncovered(config) if draws or name not in _ONLY_WHEN_SAMPLING]
    if fields := [name for name in fields if _transformers_knows(name)]:
        without = dict.fromkeys(fields)
        raise InputError(
            f"the checkpoint's generation config sets {', '.join(fields)}, which graphfence does "
            f"not apply. To go on without, add --generation-config '{json.dumps(without)}', or "
            f"give LLM generation_config={without}"
        )


def note_unapplied(checkpoint: Checkpoint) -> None:
    """Names the fields that transformers does not know either, and so would not apply."""
    for name in _uncovered(checkpoint.generation):
        if not _transformers_knows(name):
            log.warning("the generation config has the unknown field %s, which is ignored", name)


def with_overrides(checkpoint: Checkpoint, overrides: object) -> Checkpoint:
    """Replaces fields of the checkpoint's generation config. A value of None removes its field."""
    if not isinstance(overrides, Mapping) or not all(isinstance(name, str) for name in overrides):
        raise InputError(f"generation_config is {brief(overrides)}, but must be a dict of fields")
    for name in overrides:
        if name not in checkpoint.generation and not _transformers_knows(name):
            raise InputError(f"a generation config has no field {brief(name)}: check its spelling")
    fields = {**checkpoint.generation, **overrides}
    return replace(checkpoint, generation={k: v for k, v in fields.items() if v is not None})


def banned_tokens(config: Mapping[str, Any]) -> list[int]:
    words = config.get("bad_words_ids")
    single = [word[0] for word in words if _is_single(word)] if isinstance(words, list) else []
    # transformers never bans an end token, even if it is listed as a bad word.
    ends = token_list(config, "eos_token_id")
    return token_list(config, "suppress_tokens") + [token for token in single if token not in ends]


def token_list(config: Mapping[str, Any], name: str) -> list[int]:
    value = config.get(name)
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if not all(isinstance(token, int) and token >= -1 for token in tokens):
        raise InputError(
            f"the checkpoint's {name} is {brief(value)}, but must be a whole number of -1 or more, "
            "or a list of them"
        )
    return tokens


def _uncovered(config: Mapping[str, Any]) -> list[str]:
    return [name for name in config if not _is_covered(name, config)]


@functools.cache
def _transformers_knows(name: str) -> bool:
    from transformers import GenerationConfig

    return name in GenerationConfig().to_dict()


def _is_covered(name: str, config: Mapping[str, Any]) -> bool:
    value = config[name]
    if value is None or name in _APPLIED or name in _HARMLESS or name.startswith("_"):
        return True
    if name == "bad_words_ids":
        return isinstance(value, list) and all(map(_is_single, value))
    return value in _NEUTRAL[name] if name in _NEUTRAL else not value


def _is_single(word: Any) -> bool:
    return isinstance(word, list) and len(word) == 1 and isinstance(word[0], int)
