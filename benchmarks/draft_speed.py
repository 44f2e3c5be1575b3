"""What a drafted step costs, and what a draft costs that is never right. Batch 1, whole engine.

python benchmarks/draft_speed.py [--model random:8b] [--draft random:1b] [--context 1024]

Tokens drawn at random never repeat a pattern, so `ngram` is timed with those. A draft model shares
the target's noise, and is timed greedily. The last column shows that neither was right.
"""

import argparse
import random
import statistics
import time
from contextlib import nullcontext
from unittest import mock

from graphfence import LLM
from graphfence.inference.engine.model import RequestBuilder
from graphfence.inference.scheduling.drafting import Backoff

DRAWN, GREEDY = {"temperature": 1.0, "seed": 0}, {"temperature": 0}


def timed(llm: LLM, settings: dict, given: argparse.Namespace) -> tuple[float, float, float]:
    """Medians of the milliseconds a decode step, the share that drafted, and the tokens a step."""
    model, engine, runs = llm._model, llm._engine, []
    length = {"max_new_tokens": given.new_tokens, "ignore_eos": True}
    call = RequestBuilder(model, {**settings, **length})
    # The first run records the graphs. Each has a new prompt, and a draft with a clean record.
    for _ in range(1 + given.repeats):
        if backoff := getattr(engine._scheduler, "_backoff", None):
            backoff.__init__(backoff._drafting)
        prompt = random.choices(range(model.checkpoint.spec.vocabulary), k=given.context)
        engine.submit(generation := model.begin(call.request(prompt)))
        engine.run_until(lambda one=generation: bool(one.token_ids) or one.done)
        before, began = engine.statistics(), time.perf_counter()
        engine.run_until(lambda: not engine.busy)
        seconds, after = time.perf_counter() - began, engine.statistics()
        if generation.error is not None:
            raise generation.error
        steps = after.decodes - before.decodes
        seconds -= after.compile_seconds - before.compile_seconds
        drafted = (after.drafted_tokens - before.drafted_tokens) / (model.options.draft_tokens or 1)
        kept = 1 + (after.kept_drafts - before.kept_drafts) / steps
        runs.append((1000 * seconds / steps, drafted / steps, kept))
    return tuple(map(statistics.median, zip(*runs[1:], strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random:8b")
    parser.add_argument("--draft", default="random:1b")
    parser.add_argument("--device")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    random.seed(0)
    with LLM(given.model, device=given.device) as llm:
        plain = [timed(llm, settings, given)[0] for settings in (DRAWN, GREEDY)]
    print(f"no draft: {plain[0]:.3f} ms a step drawn, {plain[1]:.3f} greedy")
    print("| Draft | K | Backs off | ms a step | Plain steps | Steps drafted | Kept per step |")
    cases = ("ngram", 7, DRAWN, plain[0]), (given.draft, 4, GREEDY, plain[1])
    for draft, tokens, settings, base in cases:
        with LLM(given.model, device=given.device, draft=draft, draft_tokens=tokens) as llm:
            for backs_off in (False, True):
                always = mock.patch.object(Backoff, "allows", lambda *_: True)
                with nullcontext() if backs_off else always:
                    step, share, kept = timed(llm, settings, given)
                figures = f"{step:.3f} | {step / base:.3f} | {share:.0%} | {kept:.2f}"
                print(f"| {draft} | {tokens} | {backs_off} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
