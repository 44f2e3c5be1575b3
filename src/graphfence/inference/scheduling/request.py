"""A request for one completion, as plain data that has already been validated."""

from dataclasses import dataclass
from typing import Literal

# The most alternatives that come with a token's log-probability.
MAX_LOGPROBS = 20
# Where a chat prompt leaves the model: before its answer, inside its reasoning, or past that.
AnswerStart = Literal["fresh", "reasoning", "content"]


@dataclass(frozen=True, slots=True)
class Sampling:
    """How a token is chosen. Every default changes nothing, and a `temperature` of 0 is greedy.

    The order is: repetition penalty (over the prompt and the new tokens), presence and frequency
    penalties (over the new tokens), bias, temperature, top-k, top-p, min-p.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    # The prompt's place in its call. The noise depends on it, the seed, the position and the token.
    index: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # (token, amount), with each token once. Minus infinity bans a token.
    logit_bias: tuple[tuple[int, float], ...] = ()
    # Whether log-probabilities are taken after all of the above, or from the model's own logits.
    processed_logprobs: bool = False

    @property
    def draws(self) -> bool:
        """Whether the token is sampled at random, as opposed to greedily."""
        return self.temperature > 0 and self.top_k != 1

    @property
    def cuts(self) -> bool:
        """Whether top-k, top-p or min-p truncates the distribution."""
        return self.draws and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def adjusts(self) -> bool:
        """Whether penalties or a bias change the logits."""
        penalties = (self.repetition_penalty, self.presence_penalty, self.frequency_penalty)
        return penalties != (1, 0, 0) or bool(self.logit_bias)


@dataclass(frozen=True, slots=True)
class Request:
    prompt: tuple[int, ...]
    # The most tokens to add. It fits the context, and is 0 only for a prompt that is just scored.
    limit: int
    sampling: Sampling = Sampling()
    end_tokens: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    # How many alternatives come with each token's log-probability. None: no log-probabilities.
    logprobs: int | None = None
    # Whether the prompt's tokens, from `first_scored` on, get log-probabilities too.
    scores_prompt: bool = False
    # Whether the prompt's logits are kept, after every token.
    keeps_logits: bool = False
    # Whether the user chose the seed.
    seeded: bool = False
    # The grammar that constrains the output, in llguidance's form.
    grammar: str | None = None
    # None unless the prompt is a conversation.
    answer_start: AnswerStart | None = None
    # Requests share pages of the prefix cache only if their scopes are equal.
    cache_scope: str = ""
    # These end the answer even where its grammar is not complete, which `end_tokens` cannot.
    stop_tokens: tuple[int, ...] = ()
    # No end token or stop token is chosen until there are this many new tokens.
    min_new_tokens: int = 0
    # With `scores_prompt`: the position of the first token to score, and the logits' divisor.
    first_scored: int = 1
    score_temperature: float = 1.0
    # If set, each scored token comes with its rank, and with at least this many alternatives.
    prompt_alternatives: int | None = None
    # Whether the text shows special tokens, other than the one that ends it.
    keeps_special_tokens: bool = False

    @property
    def scored_alternatives(self) -> int:
        """How many alternatives come with each scored token of the prompt."""
        return max(self.logprobs or 0, self.prompt_alternatives or 0)

    @property
    def keeps_drafts(self) -> bool:
        """Whether drafted tokens can be accepted for this request.

        A token after a draft is chosen without the grammar's mask, and kept if the grammar allows
        it. That equals the masked choice, unless the mask would have moved a top-k or top-p cut.
        """
        return self.grammar is None or not self.sampling.cuts
