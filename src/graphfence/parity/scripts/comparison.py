"""Decides which runs of a script to make, judges them, and narrows a difference down."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from graphfence.distributed.launch.ranks import MAX_LOCAL_RANKS
from graphfence.errors import InputError
from graphfence.parity.results import Outcome, not_run
from graphfence.parity.scripts.launch import Launcher, RunFailed
from graphfence.parity.scripts.layouts import rank_by_rank
from graphfence.parity.scripts.matching import Comparison, Result, compare_runs
from graphfence.parity.scripts.patterns import patterns, wrong_ranks
from graphfence.parity.scripts.plan import CALLS_PER_STEP, RunPlan
from graphfence.parity.scripts.records import Draw
from graphfence.parity.scripts.replicas import drifting_replicas
from graphfence.parity.scripts.report import ScriptReport, ScriptRun, Unmatched, title_of
from graphfence.parity.scripts.series import RecordedRun
from graphfence.parity.scripts.tolerances import Tolerances, measure_noise

SCRIPT_MODES = ("eager", "compile", "reduce-overhead")
DEFAULT_STEPS = 5
_RACE = (
    "it is right when each collective is waited for at once, so this is a race: "
    "`graphfence check` finds its line"
)
_SAME_WORK = (
    "across rank counts the script must do the same global work: the same initial weights, and "
    "the same global batch divided among the ranks"
)


def compare_script(
    program: Sequence[str],
    rank_counts: Sequence[int],
    modes: Sequence[str] | None = None,
    steps: int = DEFAULT_STEPS,
    timeout: float | None = None,
) -> ScriptReport:
    """`program` is a script and its arguments. By default, all modes that apply to it run."""
    if modes is not None and not (modes and set(modes) <= set(SCRIPT_MODES)):
        raise InputError(
            f"modes {modes!r}: a script takes one or more of {', '.join(SCRIPT_MODES)}"
        )
    if wrong := [count for count in rank_counts if not 1 <= count <= MAX_LOCAL_RANKS]:
        raise InputError(f"{wrong[0]} ranks: give rank counts from 1 to {MAX_LOCAL_RANKS}")
    with TemporaryDirectory(prefix="graphfence-") as folder:
        launcher = Launcher(program, Path(folder), timeout)
        counts = sorted(set(rank_counts))
        plan = RunPlan(counts[0], "eager", steps, CALLS_PER_STEP * steps, serialized=True)
        try:
            reference = RecordedRun(launcher.run(plan, "the reference"))
        except RunFailed as failure:
            outcome = not_run(["eager"], counts[:1], failure.reason)
            outcome += not_run(["eager"], counts[1:], "no reference")
            return ScriptReport(outcome + Outcome(notes=(str(failure),)), counts[0])
        return _Experiment(launcher, plan, reference).report(counts, modes)


class _Experiment:
    """Eager is compared with the reference, and other modes with eager on as many ranks."""

    def __init__(self, launcher: Launcher, plan: RunPlan, reference: RecordedRun) -> None:
        self._launcher, self._plan, self._reference = launcher, plan, reference
        self._tolerances = Tolerances(reference)
        self._noise_is_measured = False
        self._outcome = Outcome()
        self._unmatched: list[Unmatched] = []
        self._narrowed_modes: set[str] = set()
        self._ran_as_written = False

    def report(self, counts: Sequence[int], asked: Sequence[str] | None) -> ScriptReport:
        is_only_cell = len(counts) == 1 and not _compiled_modes(self._reference, asked)
        compiles = False
        for count in counts:
            baseline = self._judge_eager(count, is_only_cell)
            # A script may compile at some rank counts only.
            compiles |= bool(_compiled_modes(baseline or self._reference, asked=None))
            for mode in _compiled_modes(baseline or self._reference, asked):
                if baseline is None:
                    self._outcome += not_run([mode], [count], "eager has no result")
                else:
                    self._judge(self._plan_for(count, mode), baseline)
        if not compiles:
            self._note("the script compiles nothing, so it has one mode")
        self._describe_scope(several_counts=len(counts) > 1)
        return ScriptReport(self._outcome, self._plan.ranks, tuple(dict.fromkeys(self._unmatched)))

    def _judge_eager(self, count: int, is_only_cell: bool) -> RecordedRun | None:
        """Returns the run that other modes on `count` ranks are compared with."""
        if is_only_cell:
            self._note("nothing was compared: give several rank counts, such as --ranks 1,2")
        if count == 1:
            return self._reference
        before = self._outcome
        run = self._judge(self._plan_for(count, "eager"), self._reference)
        agrees = all(each.agrees for each in self._outcome.runs[len(before.runs) :])
        if is_only_cell and agrees:
            # That it agrees with itself shows no more than that it has no race.
            self._outcome = replace(self._outcome, runs=before.runs)
        return self._reference if count == self._plan.ranks or not agrees else run

    def _judge(self, plan: RunPlan, baseline: RecordedRun) -> RecordedRun | None:
        run = None
        try:
            run = self._run(plan)
            cell = self._verdict(plan, run, baseline)
            self._outcome += Outcome(runs=(cell,))
        except RunFailed as failure:
            self._outcome += not_run([plan.mode], [plan.ranks], failure.reason)
            self._note(str(failure))
        return run

    def _verdict(self, plan: RunPlan, run: RecordedRun, baseline: RecordedRun) -> ScriptRun:
        comparison = compare_runs(run, baseline, self._tolerances)
        if comparison.differences and not self._noise_is_measured:
            self._measure_noise()
            comparison = compare_runs(run, baseline, self._tolerances)
        self._list_unmatched(plan, run, comparison)
        title = title_of(plan.mode, plan.ranks)
        if comparison.differences:
            first = comparison.differences[0]
            draw = _unlike_draw(run, baseline, first)
            if draw and _explains(draw, baseline, first):
                message = (
                    f"{title}: {first.key.title} differs, but cannot be judged: {draw.op} at "
                    f"{draw.line} draws other random numbers on other rank counts. Draw them for "
                    "the global batch, and give each rank its slice"
                )
                raise RunFailed("random numbers differ", message)
            return self._difference(plan, run, baseline, comparison, draw)
        if reason := _not_in_its_mode(run, plan.mode):
            raise RunFailed(reason, "")
        is_full = any(each.is_full for each in (*run.summaries, *baseline.summaries))
        if run.steps != baseline.steps and not is_full:
            message = (
                f"{title} made {run.steps} optimizer steps, and the reference {baseline.steps}"
            )
            raise RunFailed("other steps", message)
        results = [
            each for each in comparison.results if each.key.kind not in ("initial", "update")
        ]
        if not results:
            message = f"{title}: no module output, loss, gradient or parameter could be compared"
            raise RunFailed("nothing was compared", message)
        if plan.mode == "eager" and (drift := self._drift_as_written(plan, run)):
            return drift
        worst = max(results, key=lambda each: each.fit.error / (each.tolerance or 1))
        return _cell(plan, run, worst, len(results))

    def _plan_for(self, ranks: int, mode: str) -> RunPlan:
        # The compiler only meets our patched dropout functions in a script that needs them.
        as_written = mode != "eager" and not any(s.dropout_line for s in self._reference.summaries)
        return replace(self._plan, ranks=ranks, mode=mode, serialized=False, dropout=as_written)

    def _run(self, plan: RunPlan, purpose: str = "") -> RecordedRun:
        return RecordedRun(self._launcher.run(plan, purpose), self._reference)

    def _measure_noise(self) -> None:
        """Only needed once a tensor is further off than the tightest tolerance of its dtype."""
        self._noise_is_measured = True
        try:
            perturbed = self._run(replace(self._plan, perturbed=True), "to measure its noise")
        except RunFailed as failure:
            # A script that asserts its own results may not get through added errors.
            self._note(f"tolerances follow the dtype alone, as the noise run failed: {failure}")
            self._tolerances = Tolerances(self._reference, dtype_alone=True)
        else:
            self._tolerances = measure_noise(self._reference, perturbed)

    def _drift_as_written(self, plan: RunPlan, run: RecordedRun) -> ScriptRun | None:
        """Turning dropout off, or seeding all ranks alike, may be what kept replicas together."""
        causes = [f"dropout at {s.dropout_line}" for s in run.summaries if s.dropout_line][:1]
        causes += [f"no seed at {s.unseeded_line}" for s in run.summaries if s.unseeded_line][:1]
        if run.steps and not any(summary.is_distributed for summary in run.summaries):
            self._note("the script makes no process group, so its ranks are independent copies")
            return None
        if self._ran_as_written or not causes or not run.steps:
            return None
        self._ran_as_written = True
        written = replace(plan, dropout=True, seeds_differ=True)
        as_written = self._run(written, "with its own random numbers")
        comparison = drifting_replicas(as_written, run, self._tolerances)
        if not comparison.differences:
            return None
        remark = (
            "it differs from another rank's copy once the ranks draw their own random numbers "
            f"({' and '.join(causes)}), and is identical when they do not"
        )
        first = comparison.differences[0]
        return replace(_cell(plan, run, first, len(comparison.results)), pattern=(remark,))

    def _difference(
        self,
        plan: RunPlan,
        run: RecordedRun,
        baseline: RecordedRun,
        comparison: Comparison,
        draw: Draw | None,
    ) -> ScriptRun:
        first = comparison.differences[0]
        pattern = [*patterns(first.fit, first.tolerance, run.size, baseline.size), *first.remarks]
        if first.input_differs:
            pattern.append("its input differs already, so the cause comes before this call")
        if draw:
            pattern.append(f"{draw.op} at {draw.line} drew other random numbers than the reference")
        own = (each for summary in baseline.summaries for each in summary.draws if each.in_forward)
        if plan.mode != "eager" and (random := next(own, None)):
            pattern.append(f"{random.op} at {random.line} is random, and may have drawn otherwise")
        if first.key.kind == "gradient":
            pattern += _other_gradients(first, comparison)
        cell = replace(_cell(plan, run, first, len(comparison.results)), pattern=tuple(pattern))
        # A mode that is wrong on more ranks too, or wrong only as eager is, has nothing to add.
        if plan.mode in self._narrowed_modes or (
            baseline.size != run.size and plan.mode != "eager"
        ):
            return cell
        self._narrowed_modes.add(plan.mode)
        try:
            # Fewer steps are enough now, and another rank is the first to be late.
            plan = replace(plan, steps=first.key.step + 1, first_late_rank=1)
            return self._narrowed(cell, plan, run, baseline, first)
        except RunFailed as failure:
            self._note(f"the difference could not be narrowed down, as {failure}")
            return cell

    def _narrowed(
        self, cell: ScriptRun, plan: RunPlan, run: RecordedRun, baseline: RecordedRun, first: Result
    ) -> ScriptRun:
        key = first.key
        layers_of = None
        has_layers = any(key.owner in each.with_layers for each in self._reference.summaries)
        if key.kind == "output" and has_layers and not first.input_differs and first.fit.call >= 0:
            sides = (*run.holders(key), *baseline.holders(key))
            same_calls = len({len(holder.samples) for holder in sides}) == 1
            layers_of = key.step, key.owner, first.record.call if same_calls else -1
        # Recording inner modules changes a compiled graph, so there it takes a run of its own.
        is_eager = plan.mode == "eager"
        again = self._run(replace(plan, layers_of=layers_of if is_eager else None), "again")
        cell = replace(cell, varies=_varies(again, run, first))
        if is_eager and not cell.varies and self._agrees_when_serialized(plan, baseline, first):
            cell = replace(cell, varies=None, pattern=(*cell.pattern, _RACE))
        if layers_of is None:
            return cell
        purpose = "with its inner modules"
        base = replace(self._plan, ranks=baseline.size, steps=plan.steps, layers_of=layers_of)
        expected = self._run(base, purpose)
        actual = again if is_eager else self._run(replace(plan, layers_of=layers_of), purpose)
        layers = compare_runs(actual, expected, self._tolerances, kinds=["layer"]).differences
        if not layers:
            remark = f"its inner modules agree, so the cause is in the code of {key.owner} itself"
            reproduced = compare_runs(actual, expected, self._tolerances, ["output"]).differences
            hidden = "the difference went away when its inner modules were recorded"
            return replace(cell, pattern=(*cell.pattern, remark if reproduced else hidden))
        layer = layers[0]
        line = layer.record.line or expected.holders(layer.key)[0].records[0].line
        facts = [*patterns(layer.fit, layer.tolerance, run.size, baseline.size), *layer.remarks]
        remarks = [
            f"the innermost module whose output differs is {layer.key.owner}, called at {line}",
            *(f"there, {fact}" for fact in facts if fact not in cell.pattern),
        ]
        return replace(cell, first_divergence=layer.key.owner, pattern=(*cell.pattern, *remarks))

    def _agrees_when_serialized(self, plan: RunPlan, baseline: RecordedRun, first: Result) -> bool:
        """A race can end the same way twice, but cannot happen when nothing overlaps."""
        if plan.ranks == baseline.size:
            return True
        run = self._run(replace(plan, serialized=True), "with no op overlapping another")
        results = compare_runs(run, baseline, self._tolerances).results
        return any(each.key == first.key for each in results) and not any(
            each.differs for each in results if each.key.step == first.key.step
        )

    def _list_unmatched(self, plan: RunPlan, run: RecordedRun, comparison: Comparison) -> None:
        # A parameter's initial value and its change are further views of what is listed anyway.
        reasons = [
            (key.title, reason)
            for key, reason in comparison.unmatched.items()
            if key.kind not in ("initial", "update")
        ]
        reasons += [(what, "not recorded") for each in run.summaries for what in each.skipped]
        self._unmatched += [Unmatched(plan.ranks, plan.mode, *each) for each in reasons]

    def _describe_scope(self, several_counts: bool) -> None:
        for summary in self._reference.summaries[:1]:
            if summary.stopped:
                self._note(f"each run was stopped {summary.stopped}: --steps goes further")
            for step, owner in summary.truncated if summary.steps else ():
                self._note(
                    f"in step {step}, only {self._plan.call_limit} calls of {owner} were kept"
                )
            if summary.dropout_line:
                self._note(
                    f"dropout (at {summary.dropout_line}) was turned off for the comparison, "
                    "because its masks depend on how the work is split"
                )
            if summary.unseeded_line:
                self._note(
                    f"the script draws random numbers at {summary.unseeded_line} before it sets a "
                    "seed, so all ranks were given the same one"
                )
        if several_counts:
            self._note(_SAME_WORK)

    def _note(self, note: str) -> None:
        self._outcome += Outcome(notes=(note,) if note else ())


def _compiled_modes(eager: RecordedRun, asked: Sequence[str] | None) -> list[str]:
    possible = {
        "compile": any(summary.compile_calls for summary in eager.summaries),
        "reduce-overhead": any(summary.compiles_for_cuda for summary in eager.summaries),
    }
    if possible["compile"] and "reduce-overhead" in (asked or ()) and not all(possible.values()):
        raise InputError("mode reduce-overhead needs CUDA tensors: use eager and compile")
    return [mode for mode, can in possible.items() if can and mode in (asked or possible)]


def _cell(plan: RunPlan, run: RecordedRun, result: Result, compared: int) -> ScriptRun:
    key, record = result.key, result.record
    call = f"call {record.call}" if key.kind in ("output", "reduced", "loss") else ""
    return ScriptRun(
        ranks=plan.ranks,
        mode=plan.mode,
        step=f"step {key.step}",
        call=record.stage or call,
        captured=all(summary.captured for summary in run.summaries),
        relative_error=result.fit.error,
        tolerance=result.tolerance,
        tensor=key.title,
        agrees=not result.differs,
        wrong_ranks=wrong_ranks(result.fit, result.tolerance) if result.differs else (),
        first_divergence=key.title if result.differs else None,
        module=key.module,
        line=record.line,
        compared=compared,
    )


def _not_in_its_mode(run: RecordedRun, mode: str) -> str:
    if mode != "eager" and not any(summary.compiled_graphs for summary in run.summaries):
        return "nothing was compiled"
    if mode == "reduce-overhead" and not any(summary.captured for summary in run.summaries):
        return "not captured"
    return ""


def _varies(again: RecordedRun, run: RecordedRun, first: Result) -> bool | None:
    sides = [
        [
            replace(holder, samples=tuple(sample.without_nan() for sample in holder.samples))
            for holder in each.holders(first.key)
        ]
        for each in (again, run)
    ]
    fit = rank_by_rank(sides[0], sides[1], first.tolerance)
    return fit.error > first.tolerance if fit else None


def _unlike_draw(run: RecordedRun, baseline: RecordedRun, first: Result) -> Draw | None:
    """The last draw before the difference whose numbers the reference never drew."""
    known = {(d.elements, d.digest) for summary in baseline.summaries for d in summary.draws}
    unlike = [
        draw
        for summary in run.summaries
        for draw in summary.draws
        if (draw.elements, draw.digest) not in known
        and (draw.step, draw.time) < (first.key.step, first.record.time)
        and (draw.in_forward or first.input_differs or first.key.kind == "initial")
    ]
    return max(unlike, key=lambda draw: (draw.step, draw.time), default=None)


def _explains(draw: Draw, baseline: RecordedRun, first: Result) -> bool:
    """A draw for a rank's own slice cannot be alike. One of the reference's size should be."""
    sizes = {d.elements for s in baseline.summaries for d in s.draws if d.line == draw.line}
    return first.key.kind != "initial" and draw.elements not in sizes


def _other_gradients(first: Result, comparison: Comparison) -> list[str]:
    gradients = [each for each in comparison.results if each.key[:2] == first.key[:2]]
    wrong = [each for each in gradients if each.differs]
    if len(gradients) == 1:
        return []
    if len(wrong) == len(gradients):
        return [f"all {len(gradients)} gradients of the step differ"]
    last = f", and the last of them is that of {wrong[-1].key.owner}" if len(wrong) > 1 else ""
    return [f"{len(wrong)} of the step's {len(gradients)} gradients differ{last}"]
