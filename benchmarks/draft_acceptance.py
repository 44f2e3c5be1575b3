"""The tokens kept per step on natural prompts, with drafting in every step.

python benchmarks/draft_acceptance.py [--device cpu] [--new-tokens 80]
"""

import argparse
from unittest import mock

from draft_prompts import KINDS

from graphfence import LLM
from graphfence.inference.scheduling.drafting import Backoff

SETTINGS = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.7, "seed": 0}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device")
    parser.add_argument("--new-tokens", type=int, default=80)
    given, answers = parser.parse_args(), {}
    common = {"chat": True, "max_new_tokens": given.new_tokens}
    print("| Draft | K | Prompts | Choice | New tokens | Kept per step | Same answers |")
    # A GPU's defaults.
    for draft, tokens in (("ngram", 7), (given.draft, 4)):
        with LLM(given.target, device=given.device, draft=draft, draft_tokens=tokens) as llm:
            for kind, prompts in KINDS.items():
                for choice, settings in SETTINGS.items():
                    before = llm._engine.statistics()
                    found = [out.token_ids for out in llm.generate(prompts, **common, **settings)]
                    after = llm._engine.statistics()
                    gained = after.kept_drafts - before.kept_drafts
                    kept = 1 + gained / (after.decodes - before.decodes)
                    first = answers.setdefault((kind, choice), found)
                    same = "" if first is found else sum(map(list.__eq__, first, found))
                    row = (draft, tokens, kind, choice, sum(map(len, found)), f"{kept:.2f}", same)
                    print("|", " | ".join(map(str, row)), "|", flush=True)


if __name__ == "__main__":
    with mock.patch.object(Backoff, "allows", return_value=True):
        main()
