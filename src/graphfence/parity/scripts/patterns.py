"""Says what a difference looks like."""

import math
from collections.abc import Sequence

import torch

from graphfence.parity.compare import relative_error
from graphfence.parity.scripts.layouts import Fit, Piece


def wrong_ranks(fit: Fit, tolerance: float) -> tuple[int, ...]:
    return _ranks(_wrong_pieces(fit, tolerance))


def patterns(fit: Fit, tolerance: float, ranks: int, reference_ranks: int) -> list[str]:
    wrong = _wrong_pieces(fit, tolerance)
    found = []
    if right := sorted(set(_ranks(fit.pieces)) - set(_ranks(wrong))):
        found.append(f"only some ranks are wrong: it is right on {ranks_text(right)}")
    if any(piece.actual.shape != piece.expected.shape for piece in wrong):
        return [*found, "its shape differs"]
    if any((~piece.actual.isfinite() & piece.expected.isfinite()).any() for piece in wrong):
        return [*found, "it holds NaN or infinity"]
    factors = [_factor(piece, tolerance) for piece in wrong]
    if is_scalar := all(piece.actual.numel() == 1 for piece in wrong):
        actual, expected = wrong[0].actual.item(), wrong[0].expected.item()
        found.append(f"it is {actual:.6g}, and the reference is {expected:.6g}")
    if not any(piece.actual.any() for piece in wrong):
        found.append("it is all zeros")
    elif all(math.isclose(each, factors[0], rel_tol=2 * tolerance) for each in factors):
        meaning = _meaning(factors[0], tolerance, ranks, reference_ranks)
        if meaning or not is_scalar:
            found.append(f"it is {factors[0]:.4g} times the reference, a constant factor{meaning}")
    elif not any(map(math.isnan, factors)) and not is_scalar:
        by_rank = {piece.ranks: factor for piece, factor in zip(wrong, factors, strict=True)}
        listed = ", ".join(f"{factor:.4g} on {ranks_text(of)}" for of, factor in by_rank.items())
        found.append(f"each rank is off by a constant factor of its own: {listed}")
    elif all(_is_reordered(piece, tolerance) for piece in wrong):
        found.append("it has the reference's values in another order")
    return found


def ranks_text(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def _ranks(pieces: Sequence[Piece]) -> tuple[int, ...]:
    return tuple(sorted({rank for piece in pieces for rank in piece.ranks}))


def _wrong_pieces(fit: Fit, tolerance: float) -> Sequence[Piece]:
    wrong = [each for each in fit.pieces if relative_error(each.actual, each.expected) > tolerance]
    return wrong or fit.pieces


def _factor(piece: Piece, tolerance: float) -> float:
    """The one number that turns the reference into the piece, or NaN if none does."""
    actual, expected = (
        each.double().nan_to_num(0, 0, 0) for each in (piece.actual, piece.expected)
    )
    factor = ((actual * expected).sum() / expected.square().sum()).item()
    fits = factor and relative_error(actual / factor, expected) <= tolerance
    return factor if fits else math.nan


def _meaning(factor: float, tolerance: float, ranks: int, reference_ranks: int) -> str:
    ratio = ranks / reference_ranks
    count = "the rank count" if reference_ranks == 1 else "the ratio of the rank counts"
    meanings = {
        ratio: f": {count}, as from a sum in place of a mean, or an all-reduce too many",
        1 / ratio: f": 1 over {count}, as from a mean in place of a sum, or a division too many",
    }
    close = (text for at, text in meanings.items() if math.isclose(factor, at, rel_tol=tolerance))
    return next(close, "")


def _is_reordered(piece: Piece, tolerance: float) -> bool:
    actual, expected = (
        torch.sort(each.double().flatten())[0] for each in (piece.actual, piece.expected)
    )
    # Any two large samples of one distribution look alike when sorted, so this must be strict.
    return relative_error(actual, expected) <= min(tolerance, 1e-4)
