"""Kernels that run outside a capture on a real GPU, and correct programs that look like them."""

from functools import partial

import torch
from checker.runs.judging import finds

on_gpu = partial(finds, ranks=1, device="cuda")


def buffers():
    x, y = torch.ones(2, 1024, device="cuda").unbind()
    torch.mul(x, 2, out=y), y + 1
    return x.clone(), y.clone(), torch.cuda.Stream(), torch.cuda.CUDAGraph()


@on_gpu("escapes-capture")
def test_a_side_stream_that_is_not_forked_escapes():
    x, y, side, graph = buffers()
    with torch.cuda.graph(graph):
        with torch.cuda.stream(side):
            torch.mul(x, 2, out=y)  # fault
        out = y + 1  # fault
    torch.cuda.synchronize()
    x.fill_(5)
    graph.replay()
    assert out[0].item() == 3


@on_gpu()
def test_a_forked_side_stream_is_captured():
    x, y, side, graph = buffers()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.mul(x, 2, out=y)
        torch.cuda.current_stream().wait_stream(side)
        out = y + 1
    x.fill_(5)
    graph.replay()
    assert out[0].item() == 11


@on_gpu()
def test_unrelated_work_may_run_beside_a_capture():
    x, y, side, graph = buffers()
    with torch.cuda.graph(graph):
        with torch.cuda.stream(side):
            torch.mul(x, 2, out=y)
        out = x + 1
    torch.cuda.synchronize()
    graph.replay()
    assert out[0].item() == 2
