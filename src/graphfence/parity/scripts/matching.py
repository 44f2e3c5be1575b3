"""Compares two recorded runs of a script, tensor by tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from graphfence.parity.compare import is_half, is_inexact
from graphfence.parity.scripts import layouts
from graphfence.parity.scripts.layouts import Fit
from graphfence.parity.scripts.records import Kind, Record
from graphfence.parity.scripts.series import Holder, Key, RecordedRun, distinct
from graphfence.parity.scripts.tolerances import TOO_NOISY, Tolerances

# Parameters and gradients are judged first, because they can vouch for an output's layout.
COMPARED: tuple[Kind, ...] = ("initial", "parameter", "update", "gradient", "output", "loss")
_PHASES = {"initial": 0, "gradient": 2, "parameter": 3, "update": 4}


@dataclass(frozen=True, slots=True)
class Result:
    """One compared tensor. `record` describes the call that differs first, or else the worst."""

    key: Key
    record: Record
    fit: Fit
    tolerance: float
    remarks: tuple[str, ...] = ()
    input_differs: bool = False

    @property
    def differs(self) -> bool:
        return self.fit.error > self.tolerance

    @property
    def position(self) -> tuple[int, int, int]:
        return self.key.step, _PHASES.get(self.key.kind, 1), self.record.time


@dataclass(slots=True)
class Comparison:
    results: list[Result] = field(default_factory=list)
    # Each tensor that was not compared, with the reason.
    unmatched: dict[Key, str] = field(default_factory=dict)

    @property
    def differences(self) -> list[Result]:
        """In the order in which the script computed them."""
        return sorted((each for each in self.results if each.differs), key=lambda r: r.position)


def compare_runs(
    run: RecordedRun,
    reference: RecordedRun,
    tolerances: Tolerances,
    kinds: Sequence[Kind] = COMPARED,
) -> Comparison:
    return _Matcher(run, reference, tolerances).compare(kinds)


class _Unmatched(Exception):
    """The tensor cannot be compared. The message says why."""


class _Matcher:
    def __init__(self, run: RecordedRun, reference: RecordedRun, tolerances: Tolerances) -> None:
        self._run, self._reference, self._tolerances = run, reference, tolerances
        self._comparison = Comparison()
        self._agrees: dict[Key, bool] = {}

    def compare(self, kinds: Sequence[Kind]) -> Comparison:
        for kind in kinds:
            for key in dict.fromkeys([*self._reference.series(kind), *self._run.series(kind)]):
                try:
                    result = self._compare(key)
                except _Unmatched as reason:
                    self._comparison.unmatched[key] = str(reason)
                else:
                    self._comparison.results.append(result)
                    self._agrees[key] = not result.differs
        return self._comparison

    def _compare(self, key: Key) -> Result:
        actual, expected = self._run.holders(key), self._reference.holders(key)
        if not actual or not expected:
            raise _Unmatched(f"only in {'the reference' if expected else 'this run'}")
        tolerance = self._tolerance(key, expected)
        is_truncated = self._run.is_truncated(key) or self._reference.is_truncated(key)
        if self._run.size == self._reference.size:
            fit = layouts.rank_by_rank(actual, expected, tolerance)
            result = result_of(key, actual, fit, tolerance) if fit else None
        elif is_truncated:
            result = self._compare_first_calls(key, actual, expected, tolerance)
        else:
            result = self._compare_layouts(key, actual, expected, tolerance)
        if result is None:
            shapes = ", ".join(dict.fromkeys(str(list(each.samples[0].shape)) for each in actual))
            whole = list(expected[0].samples[0].shape)
            raise _Unmatched(f"pieces of shape {shapes} do not make up the reference's {whole}")
        if calls := result.fit.unmatched_calls:
            listed = ", ".join(map(str, calls))
            self._comparison.unmatched[key] = f"in call {listed}, the pieces' shapes do not add up"
        if result.differs and key.kind == "output":
            return self._with_input(result)
        return result

    def _tolerance(self, key: Key, expected: Sequence[Holder]) -> float:
        tolerance = self._tolerances.of(key)
        if tolerance >= TOO_NOISY:
            raise _Unmatched(
                "the reference's own value is rounding noise or NaN, or does not repeat"
            )
        if is_inexact(expected[0].samples[0].parts[0]):
            return tolerance
        if is_half(self._tolerances.dtype) and self._has_inexact_output(key):
            raise _Unmatched(
                f"whole numbers, which rounding in {self._tolerances.dtype} can change"
            )
        if self._tolerances.noise.get(key):
            raise _Unmatched("whole numbers that rounding changes in the reference too")
        return 0.0

    def _has_inexact_output(self, key: Key) -> bool:
        siblings = (each for each in self._reference.series("output") if each[:3] == key[:3])
        return any(is_inexact(self._reference.holders(k)[0].samples[0].parts[0]) for k in siblings)

    def _compare_layouts(
        self, key: Key, actual: Sequence[Holder], expected: Sequence[Holder], tolerance: float
    ) -> Result | None:
        is_forward = key.kind in ("output", "layer", "loss")
        samples = [sample for holder in (*actual, *expected) for sample in holder.samples]
        if is_forward and all(math.prod(sample.shape) == 1 for sample in samples):
            return self._compare_scalars(key, actual, expected, tolerance)
        fit = layouts.whole_or_split(actual, expected, tolerance, only=self._input_order(key))
        result = result_of(key, actual, fit, tolerance) if fit else None
        if result and not result.differs:
            return result
        if key.kind == "gradient" or is_forward:
            result = self._compare_sums(key, actual, expected, tolerance, result) or result
        if key.kind == "output" and (result is None or result.differs):
            return self._compare_stages(key, actual, expected, tolerance) or result
        if result and result.differs and not result.remarks and _replicas_differ(actual, result):
            return replace(result, remarks=("the ranks' copies also differ from each other",))
        return result

    def _compare_scalars(
        self, key: Key, actual: Sequence[Holder], expected: Sequence[Holder], tolerance: float
    ) -> Result:
        # Equal counts are the terms of a sum. Equal fractions are copies of one result.
        are_counts = all((layouts.scalars(holder) % 1 == 0).all() for holder in actual)
        fit = layouts.mean_or_sum(actual, expected, tolerance, are_counts or key.kind == "loss")
        result = result_of(key, actual, fit, tolerance)
        if not result.differs:
            return result
        per_rank = len(distinct(actual)) > 1
        gradients_agree = self._gradients_agree(key.step)
        if gradients_agree and (per_rank or self._is_scaled_by_ranks(fit, tolerance)):
            raise _Unmatched("neither a mean nor a sum over the ranks, though the gradients agree")
        values = [value for holder in actual for value in layouts.scalars(holder).tolist()]
        is_between = min(values) <= fit.pieces[0].expected.item() <= max(values)
        if gradients_agree is None and per_rank and is_between:
            raise _Unmatched("perhaps a weighted mean over the ranks, whose weights are unknown")
        return result

    def _is_scaled_by_ranks(self, fit: Fit, tolerance: float) -> bool:
        """A script may scale its loss to undo the averaging of gradients."""
        factor = (fit.pieces[0].actual / fit.pieces[0].expected).item()
        ratio = self._run.size / self._reference.size
        return any(math.isclose(factor, each, rel_tol=tolerance) for each in (ratio, 1 / ratio))

    def _gradients_agree(self, step: int) -> bool | None:
        found = [ok for key, ok in self._agrees.items() if key[:2] == ("gradient", step)]
        return all(found) if found else None

    def _compare_sums(
        self,
        key: Key,
        actual: Sequence[Holder],
        expected: Sequence[Holder],
        tolerance: float,
        as_is: Result | None,
    ) -> Result | None:
        """Partial sums are right only if the script goes on to add them up."""
        if len(distinct(actual)) == 1:
            return None
        for mean in (False, True):
            wholes = [expected, *layouts.partial_sums(distinct(expected), mean)]
            for summed in layouts.partial_sums(actual, mean):
                fit = layouts.best(*(layouts.whole_or_split(summed, w, tolerance) for w in wholes))
                if fit is None or fit.error > tolerance:
                    continue
                if self._is_added_up(key, actual):
                    reduced = None if mean else self._compare_reduced(key, wholes, tolerance)
                    return reduced or result_of(key, actual, fit, tolerance)
                remark = (
                    f"the ranks hold different values, and their {'mean' if mean else 'sum'} is "
                    "the reference: an all-reduce is missing, or has not finished"
                )
                return as_is and replace(as_is, remarks=(remark,))
        return None

    def _is_added_up(self, key: Key, actual: Sequence[Holder]) -> bool:
        if key.kind == "gradient":
            # Some optimizers reduce the gradients within their step.
            after, update = key._replace(kind="parameter"), key._replace(kind="update")
            in_step = self._agrees.get(after, False) and self._agrees.get(update, True)
            moved = any(each.samples[0].parts[0].any() for each in self._run.holders(update))
            return in_step and moved and len(distinct(self._run.holders(after))) == 1
        return all(map(self._run.was_communicated, actual)) or bool(self._gradients_agree(key.step))

    def _compare_reduced(
        self, key: Key, wholes: Sequence[Sequence[Holder]], tolerance: float
    ) -> Result | None:
        """What the script's own all-reduce made of the partial sums, if that is wrong."""
        key = key._replace(kind="reduced")
        if not (reduced := self._run.holders(key)):
            return None
        fit = layouts.best(*(layouts.whole_or_split(reduced, each, tolerance) for each in wholes))
        return result_of(key, reduced, fit, tolerance) if fit and fit.error > tolerance else None

    def _compare_stages(
        self, key: Key, actual: Sequence[Holder], expected: Sequence[Holder], tolerance: float
    ) -> Result | None:
        """In a pipeline, one name stands for other layers on each rank."""
        inputs = {holder.ranks: holder for holder in self._run.holders(_input_of(key))}

        def fit_to(other: Key, holder: Holder | None) -> Fit | None:
            theirs = self._reference.holders(other)
            fit = holder and theirs and layouts.whole_or_split([holder], theirs, tolerance)
            return fit if fit and fit.error <= tolerance else None

        def stage(holder: Holder) -> Fit | None:
            given = inputs.get(holder.ranks)
            # The last stage makes the reference's output from another input.
            if (fit := fit_to(key, holder)) and (
                len(others) > 1 or not fit_to(_input_of(key), given)
            ):
                return fit
            fits = (fit_to(other, holder) for other in others if fit_to(_input_of(other), given))
            return next((fit for fit in fits if fit and not fit_to(key, holder)), None)

        others = [k for k in self._reference.series("output") if k.step == key.step]
        others = [other for other in others if other.path == key.path]
        fits = [stage(holder) for holder in actual]
        rest = [holder for holder, fit in zip(actual, fits, strict=True) if fit is None]
        is_pipeline = len(distinct(list(inputs.values()))) > 1
        if not is_pipeline or not any(fits) or not all(map(self._run.was_communicated, rest)):
            return None
        return result_of(key, actual, max(filter(None, fits), key=lambda f: f.error), tolerance)

    def _compare_first_calls(
        self, key: Key, actual: Sequence[Holder], expected: Sequence[Holder], tolerance: float
    ) -> Result | None:
        """Later calls went unrecorded, so the two runs' calls need not cover the same data.

        The inputs of the step's first module show which calls belong together.
        """
        first = next((k for k in self._reference.series("input") if k.step == key.step), key)
        calls = min(len(holder.samples) for holder in (*actual, *expected))
        given = [
            [holder.first_calls(calls) for holder in run.holders(_input_of(first))]
            for run in (self._run, self._reference)
        ]
        fit = layouts.whole_or_split(given[0], given[1], 0.0) if all(given) else None
        # Later inputs may depend on earlier outputs, so it is the first call's that must fit.
        if not all(given) or (fit and (fit.call or fit.error <= self._tolerances.of(first))):
            actual, expected = ([h.first_calls(calls) for h in side] for side in (actual, expected))
            return self._compare_layouts(key, actual, expected, tolerance)
        # Otherwise the ranks may take whole batches in turns.
        results = []
        for inputs, outputs in zip(given[0], actual, strict=False):
            for call, sample in enumerate(inputs.samples):
                same = [at for at, each in enumerate(given[1][0].samples) if sample.equals(each)]
                if len(same) == 1 and abs(len(outputs.samples) - len(inputs.samples)) <= 1:
                    pair = [outputs.call(call)], [expected[0].call(same[0])]
                    results.append(self._compare_layouts(key, *pair, tolerance))
        if not (found := [result for result in results if result]):
            raise _Unmatched("called more often than is recorded, and with other inputs")
        first_wrong = max(found, key=lambda result: (result.differs, -result.record.call))
        return replace(first_wrong, fit=replace(first_wrong.fit, call=-1))

    def _input_fit(self, key: Key) -> Fit | None:
        key = _input_of(key)
        actual, expected = self._run.holders(key), self._reference.holders(key)
        if not actual or not expected:
            return None
        same_ranks = self._run.size == self._reference.size
        line_up = layouts.rank_by_rank if same_ranks else layouts.whole_or_split
        return line_up(actual, expected, self._input_tolerance(key, expected))

    def _input_tolerance(self, key: Key, expected: Sequence[Holder]) -> float:
        return self._tolerances.of(key) * is_inexact(expected[0].samples[0].parts[0])

    def _input_order(self, key: Key) -> Fit | None:
        """A batch's outputs must be in the order of its inputs, where those tell the order."""
        fit = self._input_fit(key) if key.kind == "output" else None
        if fit is None or fit.order is None or fit.error > 0:
            return None
        rows = {tuple(row) for piece in fit.pieces for row in piece.actual[:, :64].tolist()}
        return fit if len(rows) == sum(len(piece.actual) for piece in fit.pieces) else None

    def _with_input(self, result: Result) -> Result:
        key, fit = _input_of(result.key), self._input_fit(result.key)
        if fit is None or fit.call > result.fit.call:
            return result
        expected = self._reference.holders(key)
        tolerance = self._input_tolerance(key, expected)
        if fit.error <= tolerance:
            return result
        if not tolerance and fit.call and is_half(self._tolerances.dtype):
            # Rounding can flip the choice of a token, and each run then goes on with its own text.
            raise _Unmatched(f"from call {fit.call} on, it is given other whole numbers")
        if result.key.with_grad and self._gradients_agree(result.key.step):
            # Such as a vocabulary-parallel embedding, whose foreign rows are masked afterwards.
            raise _Unmatched("the ranks give it other inputs, though the gradients agree")
        return replace(result, input_differs=True)


def result_of(key: Key, actual: Sequence[Holder], fit: Fit, tolerance: float) -> Result:
    records = max((holder.records for holder in actual), key=len)
    return Result(key, records[min(fit.call, len(records) - 1)], fit, tolerance)


def _input_of(key: Key) -> Key:
    return key._replace(kind="input", path="")


def _replicas_differ(actual: Sequence[Holder], result: Result) -> bool:
    return result.fit.dim is None and len(distinct(actual)) > 1
