"""What becomes of each field of a generation config: it is applied, harmless, or named."""

import logging
from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint
from graphfence.inference.text.tokenizer import has_tokenizer

log = logging.getLogger(__name__)

_APPLIED = frozenset(
    """
    do_sample eos_token_id max_new_tokens min_p repetition_penalty stop_strings suppress_tokens
    temperature top_k top_p
    """.split()  # noqa: SIM905
)
# Bookkeeping, speed, what else is returned, and what only tunes a method that is itself named.
_HARMLESS = frozenset(
    """
    transformers_version bos_token_id pad_token_id decoder_start_token_id renormalize_logits
    use_cache cache_config max_cache_len compile_config disable_compile prefill_chunk_size
    continuous_batching_config low_memory early_stopping length_penalty
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    max_matching_ngram_size assistant_lookbehind target_lookbehind
    """.split()  # noqa: SIM905
)
# The values that do nothing, for the fields where those are not 0, false or empty.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "max_length": (20,),
    "num_beams": (1,),
    "num_beam_groups": (1,),
    "num_return_sequences": (1,),
    "typical_p": (1,),
    "guidance_scale": (1,),
    "encoder_repetition_penalty": (1,),
    "forced_bos_token_id": (),
    "forced_eos_token_id": (),
    "cache_implementation": ("dynamic", "static", "hybrid", "sliding_window", "offloaded"),
}


def note_unapplied(checkpoint: Checkpoint) -> None:
    """A field that is not known here is named too."""
    config = checkpoint.generation
    for name in config:
        if not _is_covered(name, config):
            log.warning("the generation config sets %s, which graphfence does not apply", name)
    if config.get("stop_strings") and not has_tokenizer(checkpoint):
        log.warning("the generation config sets stop_strings, which need a tokenizer to apply")


def banned_tokens(config: Mapping[str, Any]) -> list[int]:
    words = config.get("bad_words_ids")
    single = [word[0] for word in words if _is_single(word)] if isinstance(words, list) else []
    # transformers never takes an end token for a bad word.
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


def _is_covered(name: str, config: Mapping[str, Any]) -> bool:
    value = config[name]
    if value is None or name in _APPLIED or name in _HARMLESS or name.startswith("_"):
        return True
    if name == "bad_words_ids":
        return isinstance(value, list) and all(map(_is_single, value))
    if name == "max_length" and "max_new_tokens" in config:
        return True
    return value in _NEUTRAL[name] if name in _NEUTRAL else not value


def _is_single(word: Any) -> bool:
    return isinstance(word, list) and len(word) == 1 and isinstance(word[0], int)
