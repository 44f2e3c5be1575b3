"""Log-probabilities of new tokens and of prompts, from logits that are spread over the ranks."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from graphfence.inference.kernels.sampling.exact_logprobs import join_tallies, tally
from graphfence.inference.models.decoder import Decoder
from graphfence.inference.runtime.buffers import Buffers
from graphfence.inference.runtime.slots import column_of
from graphfence.inference.runtime.transfers import read_later, upload
from graphfence.inference.scheduling.plan import Plan
from graphfence.inference.scheduling.request import MAX_LOGPROBS

# The logits of a prompt are computed for this many tokens at a time, which bounds their memory.
_PROMPT_ROWS = 256


def logprobs(decoder: Decoder, logits: Tensor, tokens: Tensor) -> Tensor:
    """For each row: its token's log-probability, the `MAX_LOGPROBS` highest, and their tokens.

    `logits` are this rank's part. With a small vocabulary, some of the highest are minus infinity.
    """
    first, width = decoder.first_token, logits.shape[1]
    if decoder.spec.exact is not None:
        # The softmax's denominator is summed in fixed point, which no rank count can change.
        peaks = decoder.group.stack(logits.amax(1)).amax(0)
        tallies = decoder.group.stack(tally(logits, peaks, tokens, first, MAX_LOGPROBS))
        return join_tallies(tallies, peaks)
    column, held = column_of(tokens, first, width)
    own = torch.where(held[:, None], logits.gather(1, column[:, None]), -torch.inf)
    padded = F.pad(logits, (0, MAX_LOGPROBS), value=-torch.inf) if width < MAX_LOGPROBS else logits
    best, columns = padded.topk(MAX_LOGPROBS)
    parts = [logits.logsumexp(1, keepdim=True), own, best, (columns + first).float()]
    everyone = decoder.group.stack(torch.cat(parts, dim=1)).transpose(0, 1)
    totals, own, best, candidates = everyone.split([1, 1, MAX_LOGPROBS, MAX_LOGPROBS], dim=2)
    total, (best, places) = totals.logsumexp(1), best.flatten(1).topk(MAX_LOGPROBS)
    return torch.cat(
        [own.amax(1) - total, best - total, candidates.flatten(1).gather(1, places)], 1
    )


def of_prompts(
    decoder: Decoder, buffers: Buffers, plan: Plan
) -> tuple[dict[int, Callable[[], list[list[float]]]], dict[int, Tensor]]:
    """The `logprobs` and the logits that the chunks of the step that just ran have asked for.

    Both are keyed by the chunk's index in the plan. As for new tokens, log-probabilities are read
    later. Whole logits are too large for that, so they make the host wait for the device.
    """
    scores, whole, first = {}, {}, len(plan.decodes)
    for place, chunk in enumerate(plan.chunks):
        if chunk.scored:
            tokens = upload(chunk.scored, np.int32, decoder.device)
            parts = _prompt_logits(decoder, buffers, first, len(tokens))
            found = [logprobs(decoder, logits, tokens[rows])[:real] for logits, rows, real in parts]
            scores[place] = read_later(torch.cat(found))
        if chunk.keeps_logits:
            parts = _prompt_logits(decoder, buffers, first, len(chunk.tokens))
            whole[place] = torch.cat([decoder.gather(each)[:real].cpu() for each, _, real in parts])
        first += len(chunk.tokens)
    return scores, whole


def _prompt_logits(
    decoder: Decoder, buffers: Buffers, first: int, count: int
) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Yields a padded block of logits, its rows in the chunk, and how many are not padding."""
    for start in range(0, count, _PROMPT_ROWS):
        real = min(_PROMPT_ROWS, count - start)
        rows = torch.arange(buffers.padded_size(real, prefills=True), device=decoder.device)
        rows = (rows + start).clamp(max=count - 1)
        yield decoder.logits(buffers.hidden[first + rows]), rows, real
