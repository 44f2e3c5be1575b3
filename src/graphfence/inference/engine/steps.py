"""What runs on the device, as plain functions. A mode compiles or captures them."""

from torch import Tensor

from graphfence.inference.engine.state import State
from graphfence.inference.models.decoder import Decoder


def prefill(decoder: Decoder, chunk: Tensor, state: State) -> Tensor:
    return decoder(chunk, state.positions, state.cache)


def decode(decoder: Decoder, state: State) -> Tensor:
    return decoder.logits(decoder(state.tokens, state.positions, state.cache))[:, 0]


def choose(decoder: Decoder, logits: Tensor, state: State, draws: bool, cuts: bool) -> None:
    """Picks the next tokens from each rank's `logits`, and moves the positions on.

    Ranks exchange their best candidates and take the best of those, so they cannot disagree.
    Only a top-k or top-p cut needs the whole vocabulary.
    """
    ops = decoder.ops
    floor = ops.threshold(decoder.gather(logits), state.settings) if cuts else None
    seed = state.seed if draws else None
    best = ops.best_token(logits, decoder.first_token, floor, state.settings, seed, state.positions)
    ops.advance(decoder.group.stack(best), state.tokens, state.positions)
