"""Each rule's page shows a fault that gets that rule, and a fix that is clean."""

import re
from pathlib import Path

import pytest
from checker.runs.judging import HASTY, assert_judged, run_case
from rank_pool import on_ranks

from graphfence.checker.analysis.findings import RULES
from graphfence.checker.runs.job import check_program

PAGES = Path(__file__).parents[3] / "docs" / "checker" / "rules"
ON_GPU = ("stream-race", "crosses-capture", "escapes-capture", "stale-graph")
FATAL = ("free-in-flight", "crosses-capture", "deadlock")
START = """\
import torch, torch.distributed as dist
torch.set_default_device("{device}")
dist.init_process_group("{backend}")
rank, x, whole = dist.get_rank(), torch.ones(8), torch.empty(16)
side = torch.cuda.Stream() if x.is_cuda else None
dist.all_reduce(x)
"""


@pytest.mark.parametrize(
    "rule", [pytest.param(rule, marks=[pytest.mark.gpu] * (rule in ON_GPU)) for rule in RULES]
)
def test_the_fault_is_found_and_the_fix_is_clean(rule, tmp_path):
    device, backend = ("cuda", "nccl") if rule in ON_GPU else ("cpu", "gloo")
    snippets = re.findall(r"```python\n(.*?)```", (PAGES / f"{rule}.md").read_text(), re.S)
    (tmp_path / device).mkdir()
    for name, snippet, rules in zip(("fault", "fix"), snippets, [(rule,), ()], strict=True):
        path = tmp_path / device / f"{name}.py"
        path.write_text(START.format(device=device, backend=backend) + snippet)
        if rules and rule in FATAL:
            assert_judged(check_program([str(path)], 2, settings=HASTY), rules)
        else:
            assert_judged(on_ranks(run_case, path, device=device)[0], rules)
