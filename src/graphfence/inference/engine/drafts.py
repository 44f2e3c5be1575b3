"""Opens the `--draft`, refuses one that does not suit its target, and estimates its cost."""

import logging
from dataclasses import dataclass

from graphfence.errors import InputError
from graphfence.inference.checkpoints.checkpoint import Checkpoint, open_checkpoint
from graphfence.inference.checkpoints.weights import Weights, find_weights
from graphfence.inference.models.spec import Spec
from graphfence.inference.runtime.options import Options
from graphfence.inference.runtime.proposers import Draft
from graphfence.inference.scheduling.drafting import Drafting
from graphfence.inference.text.tokenizer import open_tokenizer

log = logging.getLogger(__name__)
NGRAM = "ngram"


@dataclass(frozen=True, slots=True)
class _Device:
    # The default `--draft-tokens`, for n-grams and for a draft model.
    ngram_tokens: int
    model_tokens: int
    # What one more token adds to the time of a batch-1 step, as a share of it.
    row_cost: float
    # Launching a layer's kernels takes as long as reading this many weights.
    layer_weights: float


_DEVICES = {
    "cuda": _Device(ngram_tokens=7, model_tokens=4, row_cost=0.017, layer_weights=17e6),
    "cpu": _Device(ngram_tokens=3, model_tokens=3, row_cost=0.15, layer_weights=1e6),
}


def open_draft(target: Checkpoint, options: Options) -> tuple[Draft | None, Drafting | None]:
    """Returns what the ranks need to load, and the scheduler's settings for drafts."""
    if options.draft is None:
        return None, None
    device, spec = _DEVICES[options.device], target.spec
    # In a model with experts, each further token also reads experts of its own.
    row_cost = device.row_cost + _step_cost(spec, device, 2) / _step_cost(spec, device) - 1
    if options.draft == NGRAM:
        tokens = options.draft_tokens or device.ngram_tokens
        return Draft(tokens), Drafting(tokens, spec.context, row_cost)
    weights = _draft_model(options.draft, target)
    if weights.spec.is_recurrent and not spec.is_recurrent:
        raise InputError(
            "the draft has recurrent layers, and its target has none to share a cache with: "
            f"use a smaller model of the target's family, or --draft {NGRAM}"
        )
    cost = _step_cost(weights.spec, device) / _step_cost(spec, device)
    if cost >= 1:
        log.warning("the draft is no quicker than its target, so it cannot save time")
    tokens, context = options.draft_tokens or device.model_tokens, weights.spec.context
    if weights.spec.rope_switch not in (0, spec.rope_switch):
        # Only a switch of the target makes the scheduler compute a sequence again.
        context = min(context, weights.spec.rope_switch)
    drafting = Drafting(
        tokens, min(spec.context, context), row_cost, cost, weights.spec.is_recurrent
    )
    return Draft(tokens, weights), drafting


def _draft_model(name: str, target: Checkpoint) -> Weights:
    try:
        draft = open_checkpoint(name)
        if (difference := _difference(draft, target)) is None:
            return find_weights(draft)
    except InputError as error:
        raise InputError(f"--draft takes {NGRAM} or a model, and {error}") from error
    raise InputError(
        f"the draft has another vocabulary: {difference}. "
        f"Use a smaller model of the target's family, or --draft {NGRAM}"
    )


def _difference(draft: Checkpoint, target: Checkpoint) -> str | None:
    """How the two vocabularies differ, if they do. Padding and added tokens do not count."""
    sizes = draft.spec.vocabulary, target.spec.vocabulary
    opened = map(open_tokenizer, (draft, target))
    tokenizers = [each.pretrained for each in opened if each and each.pretrained is not None]
    needed = max(sizes)
    if len(tokenizers) == 2:
        ours, theirs = ({n: text for text, n in each.get_vocab().items()} for each in tokenizers)
        added = {token for each in tokenizers for token in each.added_tokens_decoder}
        ordinary = (ours.keys() | theirs.keys()) - added
        if differing := [token for token in ordinary if ours.get(token) != theirs.get(token)]:
            token = min(differing)
            return (
                f"its token {token} is {ours.get(token)!r}, and the target's {theirs.get(token)!r}"
            )
        needed = min(needed, len(theirs))
    if min(sizes) < needed:
        return f"it has {sizes[0]:,} tokens, and the target {sizes[1]:,}"
    return None


def _step_cost(spec: Spec, device: _Device, rows: int = 1) -> float:
    return spec.weights_per_step(spec.shards(1)[0], rows) + device.layer_weights * len(spec.layers)
