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
from graphfence.inference.scheduling.plan import Plan, Scoring
from graphfence.inference.scheduling.request import MAX_LOGPROBS

# The logits of a prompt are computed for this many tokens at a time, which bounds their memory.
_PROMPT_ROWS = 256


def logprobs(decoder: Decoder, logits: Tensor, tokens: Tensor, count: int = MAX_LOGPROBS) -> Tensor:
    """For each row: its token's log-probability, the `count` highest, and their tokens.

    `logits` are this rank's part. With a small vocabulary, some of the highest are minus infinity.
    """
    first, width = decoder.first_token, logits.shape[1]
    if decoder.spec.exact is not None:
        # The softmax's denominator is summed in fixed point, which no rank count can change.
        peaks = decoder.group.stack(logits.amax(1)).amax(0)
        tallies = decoder.group.stack(tally(logits, peaks, tokens, first, count))
        return join_tallies(tallies, peaks)
    own = _own_logits(decoder, logits, tokens)
    padded = F.pad(logits, (0, count), value=-torch.inf) if width < count else logits
    best, columns = padded.topk(count)
    parts = [logits.logsumexp(1, keepdim=True), own, best, (columns + first).float()]
    everyone = decoder.group.stack(torch.cat(parts, dim=1)).transpose(0, 1)
    totals, own, best, candidates = everyone.split([1, 1, count, count], dim=2)
    total, (best, places) = totals.logsumexp(1), best.flatten(1).topk(count)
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
    scored: dict[int, tuple[int, Scoring]] = {}
    whole, first = {}, len(plan.decodes)
    for place, chunk in enumerate(plan.chunks):
        if chunk.scoring is not None:
            scored[place] = first + chunk.scoring.first, chunk.scoring
        if chunk.keeps_logits:
            rows = torch.arange(first, first + len(chunk.tokens), device=decoder.device)
            parts = _prompt_logits(decoder, buffers, rows)
            whole[place] = torch.cat([decoder.gather(each)[:real].cpu() for each, _, real in parts])
        first += len(chunk.tokens)
    if not scored:
        return {}, whole
    counts = [len(scoring.tokens) for _, scoring in scored.values()]
    found = _scores(decoder, buffers, list(scored.values())).split(counts)
    return dict(zip(scored, map(read_later, found), strict=True)), whole


def _scores(decoder: Decoder, buffers: Buffers, scored: list[tuple[int, Scoring]]) -> Tensor:
    """Scores all chunks together, so that the head is read once for many short ones.

    Each `Scoring` comes with its first row in the step. If any asks for alternatives, each row of
    the result ends with its token's rank.
    """
    device = decoder.device
    pairs = [pair for first, scoring in scored for pair in enumerate(scoring.tokens, first)]
    rows, tokens = upload(pairs, np.int32, device).T
    by_row = [scoring.temperature for _, scoring in scored for _ in scoring.tokens]
    temperatures = upload(by_row, np.float32, device) if set(by_row) != {1} else None
    alternatives = MAX_LOGPROBS if any(scoring.alternatives for _, scoring in scored) else 0
    found = []
    for logits, block, real in _prompt_logits(decoder, buffers, rows):
        if temperatures is not None:
            # The divisor is a tensor, as in `processed_logits`: a GPU would invert a number first.
            logits /= temperatures[block, None]
        scores = logprobs(decoder, logits, tokens[block], alternatives)
        if alternatives:
            scores = torch.cat([scores, _token_ranks(decoder, logits, tokens[block])], dim=1)
        found.append(scores[:real])
    return torch.cat(found)


def _token_ranks(decoder: Decoder, logits: Tensor, tokens: Tensor) -> Tensor:
    """For each row, how many tokens are at least as likely as its own, which counts too."""
    own = decoder.group.stack(_own_logits(decoder, logits, tokens)).amax(0)
    return decoder.group.stack((logits >= own).sum(1, keepdim=True)).sum(0).float()


def _own_logits(decoder: Decoder, logits: Tensor, tokens: Tensor) -> Tensor:
    """A column with each row's token's logit, or minus infinity if another rank holds the token."""
    column, held = column_of(tokens, decoder.first_token, logits.shape[1])
    return torch.where(held[:, None], logits.gather(1, column[:, None]), -torch.inf)


def _prompt_logits(
    decoder: Decoder, buffers: Buffers, rows: Tensor
) -> Iterator[tuple[Tensor, Tensor, int]]:
    """Yields a padded block of logits, its indices into `rows`, and how many are not padding."""
    for start in range(0, len(rows), _PROMPT_ROWS):
        real = min(_PROMPT_ROWS, len(rows) - start)
        block = torch.arange(buffers.padded_size(real, prefills=True), device=decoder.device)
        block = (block + start).clamp(max=len(rows) - 1)
        yield decoder.logits(buffers.hidden[rows[block]]), block, real
