"""Mutants of the code that Inductor generates for our decoder.

The oracle knows nothing of the checker. It runs a mutant twice, with each collective done at its
launch and then at its wait. The mutant races if that changes what it computes.
"""

import os
import re
from contextlib import closing
from copy import deepcopy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._inductor.codecache import PyCodeCache
from torch._inductor.output_code import CompiledFxGraph
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import graphfence
from graphfence.distributed.group import Group
from graphfence.inference.checkpoints.checkpoint import open_checkpoint
from graphfence.inference.checkpoints.weights import find_weights
from graphfence.inference.runtime.build import load_decoder, make_runner
from graphfence.inference.runtime.job import Place
from graphfence.inference.runtime.options import resolve_options
from graphfence.inference.scheduling.plan import Admission, Plan
from graphfence.inference.scheduling.request import Sampling

INDENT = " " * 8
WAIT = re.compile(r"torch\.ops\._c10d_functional\.wait_tensor\.default\((.*)\)$")
KERNEL = ("cpp_fused", "extern_kernels.")


class Peer(TorchDispatchMode):
    """Stands in for the collectives. A `late` one holds garbage until its wait."""

    def __init__(self, late):
        super().__init__()
        self.late, self.pending = late, {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace != "_c10d_functional":
            return op(*args, **(kwargs or {}))
        source = args[0]
        if "wait_tensor" in op.name():
            self.pending.pop(source.untyped_storage(), lambda: None)()
            return source
        if "all_reduce_" in op.name():
            output, own = source, source.clone()

            def finish():
                output.copy_(own * 1.5 + 1)
        else:
            output = source.clone()

            def finish():
                output.copy_(source)

        if self.late:
            output.fill_(torch.nan)
            self.pending[output.untyped_storage()] = finish
        else:
            finish()
        return output


class Graph:
    """A generated module, cut into the statements of its `call` and the text around them."""

    def __init__(self, source, arguments):
        self.arguments = arguments
        parts = re.search(r"(.*def call\(self, args\):\n)(.*?)(\nrunner = .*)", source, re.S)
        self.head, body, self.tail = parts.groups()
        lines = (re.sub(r"(^|; )del [\w, ]+", "", line.strip()) for line in body.splitlines())
        self.lines = [line for line in lines if line and not line.startswith(("#", "assert_"))]
        self.waits = [index for index, line in enumerate(self.lines) if WAIT.match(line)]
        # A statement that is moved up finds the buffers of an earlier run under their names.
        self.earlier = {}
        with Peer(late=False):
            self.earlier = self.load([*self.lines[:-1], "return locals()"])()[0]

    def load(self, lines):
        earlier = {name: value for name, value in self.earlier.items() if name.startswith("buf")}
        bound = [f"{name} = EARLIER[{name!r}]" for name in earlier]
        body = "".join(f"{INDENT}{line}\n" for line in (*bound, *lines))
        module = PyCodeCache.load(self.head + body + self.tail)
        module.empty_strided_cpu = lambda sizes, strides, dtype: torch.empty_strided(
            sizes, strides, dtype=dtype
        ).zero_()

        def run():
            module.EARLIER, arguments = deepcopy((earlier, self.arguments))
            return module.call(list(arguments)), arguments

        return run

    def dropped(self):
        for wait in self.waits:
            yield self.lines[:wait] + self.lines[wait + 1 :]

    def sunk(self):
        """Each wait below each statement, down to the second kernel after it."""
        for wait in self.waits:
            before = [*self.lines[:wait], f"held = {WAIT.match(self.lines[wait])[1]}"]
            rest = self.lines[wait + 1 :]
            for cut in range(1, len(rest)):
                late = "torch.ops._c10d_functional.wait_tensor.default(held)"
                yield [*before, *rest[:cut], late, *rest[cut:]]
                if sum(line.startswith(KERNEL) for line in rest[:cut]) == 2:
                    break

    def hoisted(self):
        """Each reuse of a buffer, with the kernel that then writes it, above each earlier wait."""
        lines, start = self.lines, 0
        for end, line in enumerate(lines, 1):
            if line.startswith("buf") and "torch.ops" not in line:
                continue
            block = lines[start:end]
            if line.startswith(KERNEL) and any(each.endswith("# reuse") for each in block):
                for wait in (wait for wait in self.waits if wait < start):
                    yield [*lines[:wait], *block, *lines[wait:start], *lines[end:]]
            start = end


def races(run):
    results = []
    for late in (False, True):
        with Peer(late):
            results.append([each for each in tree_leaves(run()) if isinstance(each, torch.Tensor)])
    return not all(a.allclose(b, 0, 0, equal_nan=True) for a, b in zip(*results, strict=True))


def rules_found(run):
    try:
        with graphfence.checking():
            run()
    except graphfence.GraphfenceError as error:
        assert error.verdict == "findings", error
        return {finding["rule"] for finding in error.findings}
    return set()


@pytest.fixture(scope="module")
def graphs():
    """The two graphs of a decode step, on a Gloo group of one, which launches all the same."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    # On a busy machine, OpenMP's threads would spin for each other in every tiny kernel.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    weights = find_weights(open_checkpoint("random:micro"))
    place = Place(Group(0, 1, dist.group.WORLD.group_name), torch.device("cpu"))
    decoder = load_decoder(weights, resolve_options("compile", "cpu"), place)
    seen, stock = [], CompiledFxGraph.__call__

    def call(graph, arguments):
        seen.append((graph.source_code, deepcopy(list(arguments))))
        with Peer(late=False):
            return stock(graph, arguments)

    with torch.no_grad(), closing(make_runner(decoder, "compile")) as runner:
        runner.grow(2)
        with mock.patch.object(CompiledFxGraph, "__call__", call):
            runner.launch(Plan((Admission(1, 3, Sampling()),), ((1, 0, 1),), decodes=(1,)))
        yield [Graph(*each) for each in seen]
    torch.compiler.reset()
    torch.set_num_threads(threads)
    dist.destroy_process_group()


def test_the_original_is_clean(graphs):
    # The embedding and two sums for each of two layers; then the best tokens.
    assert [len(graph.waits) for graph in graphs] == [5, 1]
    for graph in graphs:
        run = graph.load(graph.lines)
        assert not races(run) and not rules_found(run)


@pytest.mark.parametrize(
    ("mutation", "rule"),
    [("dropped", "use-before-wait"), ("sunk", "use-before-wait"), ("hoisted", "write-in-flight")],
)
def test_a_mutant_is_caught_if_and_only_if_it_races(graphs, mutation, rule):
    runs = [graph.load(lines) for graph in graphs for lines in getattr(graph, mutation)()]
    racing, found = [races(run) for run in runs], [rules_found(run) for run in runs]
    print(f"{mutation}: {len(runs)} mutants, of which {sum(racing)} race")
    assert [bool(rules) for rules in found] == racing
    assert sum(racing) >= 6 and any(rule in rules for rules in found)
