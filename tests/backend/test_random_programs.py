"""Random programs of collectives, views, copies, matrix products and graph breaks."""

import os

import fenced_programs as programs
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from rank_pool import on_ranks

# Each takes square matrices a and b, and the last line leaves one in r.
COLLECTIVES = (
    "r = total(a.contiguous())",
    "r = ops.broadcast(a.contiguous(), 1, GROUP)",
    "r = ops.all_to_all_single(a.contiguous(), [8, 8], [8, 8], GROUP)",
    "r = gather(a.contiguous()[:8])",
    "r = gather(a @ b)[4:20]",
    "r = ops.reduce_scatter_tensor(torch.cat([a, b]).contiguous(), 'sum', WORLD, GROUP)",
    "r = ops.all_reduce_coalesced([a @ b, b.contiguous()], 'sum', GROUP)[1]",
    "r = ops.all_gather_into_tensor_coalesced([a @ b, b @ a], WORLD, GROUP)[0][8:24]",
    "r = a @ b; ops.all_reduce_(r, 'sum', GROUP)",
)
OTHERS = (
    "r = wait(a)",
    "r = wait(a.t())",
    "r = wait(a.t().contiguous())",
    "r = a.t()",
    "r = a.clone()",
    "r = a @ b % 5",
    "r = a @ x",
    "r = a + b",
    "r = a.clone(); r[:4] = b[4:8]",
    "r = a; torch._dynamo.graph_break()",
)
picks = st.integers(0, 3)
steps = st.tuples(st.sampled_from(COLLECTIVES) | st.sampled_from(OTHERS), picks, picks)


def source(program):
    lines = ["def program(x, w):", "values = [x, w, x @ w, w @ x]"]
    for step, first, second in program:
        lines += [f"a, b = values[{-1 - first}], values[{-1 - second}]", step, "values.append(r)"]
    return "\n    ".join([*lines, "return values[-1], values[-2] @ w, values[-4]"])


def count_wrong(text):
    scope = dict(vars(programs))
    exec(text, scope)
    return programs.wrong_calls(scope["program"], 8)


@settings(max_examples=int(os.environ.get("FENCE_EXAMPLES", "8")), phases=[Phase.generate])
@given(st.lists(steps, min_size=6, max_size=12))
def test_a_random_program_is_clean_and_gives_the_eager_result(program):
    assert on_ranks(count_wrong, source(program)) == [0, 0], source(program)
