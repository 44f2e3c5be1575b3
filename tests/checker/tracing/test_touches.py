"""Every way to touch a buffer in flight, and the things that leave its bytes alone."""

import copy
import gc
import io
import pickle
import time
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from checker.runs.judging import assert_judged, finds, report_of
from rank_pool import on_ranks


@torch.library.custom_op("check_tests::total", mutates_args=())
def custom_total(x: torch.Tensor) -> torch.Tensor:
    return x.sum()


@torch.library.custom_op("check_tests::clear", mutates_args=["x"])
def custom_clear(x: torch.Tensor) -> None:
    x.zero_()


def under_inference_mode(x):
    with torch.inference_mode():
        torch.nn.functional.linear(x, torch.ones(2, 4))


READS = {
    "item": lambda x: x[0, 0].item(),
    "bool": lambda x: bool(x[0, 0]),
    "tolist": lambda x: x.tolist(),
    "tolist of a subclass": lambda x: x.as_subclass(type("Own", (torch.Tensor,), {})).tolist(),
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "dlpack": np.from_dlpack,
    "print": lambda x: print(x, file=io.StringIO()),
    "format": lambda x: f"{x[0, 0]:.2f}",
    "print a parameter": lambda x: repr(torch.nn.Parameter(x)),
    "save": lambda x: torch.save({"x": x}, io.BytesIO()),
    "save a parameter": lambda x: torch.save(torch.nn.Parameter(x), io.BytesIO()),
    "safetensors": lambda x: safetensors.torch.save({"x": x}),
    "pickle": pickle.dumps,
    "deepcopy": copy.deepcopy,
    "tensor": lambda x: torch.tensor([x[0, 0], x[0, 1]]),
    "equal": lambda x: torch.equal(x, torch.ones(4, 4)),
    "cast": lambda x: x.double(),
    "contiguous": lambda x: x.t().contiguous(),
    "reshape": lambda x: x.t().reshape(-1),
    "cat": lambda x: torch.cat([torch.ones(1, 4), x]),
    "foreach": lambda x: torch._foreach_norm([x]),
    "as bytes": lambda x: x.view(torch.uint8)[3, 15].item(),
    "vmap": lambda x: torch.vmap(torch.sum)(x),
    "inference mode": under_inference_mode,
    "custom op": custom_total,
}
WRITES = {
    "in place": lambda x: x.mul_(2),
    "setitem": lambda x: x.__setitem__((0, 0), 1),
    "mask": lambda x: x.__setitem__(torch.eye(4, dtype=torch.bool), 1),
    "out": lambda x: torch.mm(torch.eye(4), torch.eye(4), out=x),
    "data": lambda x: x.data.copy_(torch.eye(4)),
    "random": lambda x: x.normal_(),
    "foreach": lambda x: torch._foreach_zero_([x]),
    "storage": lambda x: x.untyped_storage().fill_(0),
    "custom op": custom_clear,
}
NEITHER = {
    "metadata": lambda x: (x.shape, x.stride(), x.numel(), len(x), x.is_contiguous()),
    "views": lambda x: (x.t(), x[1], x.reshape(-1), x.chunk(2), x.unbind(), x.detach(), list(x)),
    "no-op casts": lambda x: (x.float(), x.cpu(), x.to(x), x.contiguous(), x.type_as(x)),
    "alike": lambda x: (torch.zeros_like(x), x.new_ones(2), torch.randn_like(x), x.new_tensor([1])),
    "as a template": lambda x: (torch.ones(16).view_as(x), torch.ones(2).double().type_as(x)),
    "as a tensor": lambda x: (torch.as_tensor(x), torch.nn.Parameter(x), copy.copy(x)),
    "empty slice": lambda x: x[:0].zero_(),
}
KINDS = {
    "read": (READS, ("use-before-wait",)),
    "write": (WRITES, ("write-in-flight",)),
    "neither": (NEITHER, ()),
}


def touch_in_flight(kind, name, inference):
    def program():
        x = torch.ones(4, 4)
        work = dist.all_reduce(x, async_op=True)
        with torch.inference_mode(inference):
            KINDS[kind][0][name](x)
        work.wait()

    return report_of(program)


@pytest.mark.parametrize("inference", [False, True], ids=["", "inference"])
@pytest.mark.parametrize(("kind", "name"), [(k, n) for k in KINDS for n in KINDS[k][0]])
def test_a_touch_is_judged_by_what_it_does_to_the_bytes(kind, name, inference):
    report, _ = on_ranks(touch_in_flight, kind, name, inference)
    assert_judged(report, KINDS[kind][1])


def normalize_while_gathering(layer, training, inference):
    def program():
        norm = layer(4, track_running_stats=True).train(training)
        work = dist.all_gather_into_tensor(torch.empty(8), norm.running_var, async_op=True)
        with torch.inference_mode(inference):
            norm(torch.randn(2, 4, 3))
        work.wait()

    return report_of(program)


@pytest.mark.parametrize("inference", [False, True], ids=["", "inference"])
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("layer", [torch.nn.BatchNorm1d, torch.nn.InstanceNorm1d])
def test_a_norm_writes_its_running_statistics_only_in_training(layer, training, inference):
    report, _ = on_ranks(normalize_while_gathering, layer, training, inference)
    assert_judged(report, ("write-in-flight",) if training else ())


@finds()
def test_interleaved_columns_do_not_overlap():
    x = torch.ones(4, 4)
    work = dist.all_gather([torch.empty(4, 2), torch.empty(4, 2)], x[:, ::2], async_op=True)
    x[:, 1::2].zero_()
    work.wait()


@finds("write-in-flight")
def test_slices_that_share_one_element_do():
    bucket = torch.ones(16)
    work = dist.all_reduce(bucket[:8], async_op=True)
    bucket[7:].zero_()  # fault
    work.wait()


def release_in_flight(how):
    """The all-reduce is over before its storage goes, or Gloo would crash."""

    def program():
        x = torch.ones(1024)
        work = dist.all_reduce(x, async_op=True)
        while not dist.Work.is_completed.__wrapped__(work):
            pass
        RELEASES[how](x)
        work.wait()

    return report_of(program)


RELEASES = {
    "resize": lambda x: x.untyped_storage().resize_(0),
    "typed resize": lambda x: x._typed_storage()._resize_(0),
    "grow": lambda x: x.resize_(4096),
    "data": lambda x: setattr(x, "data", torch.empty(0)),
    "set": lambda x: x.set_(),
}


@pytest.mark.parametrize("how", RELEASES)
def test_a_storage_may_not_be_released_in_flight(how):
    report, _ = on_ranks(release_in_flight, how)
    assert_judged(report, ("free-in-flight",))
    assert not report.incomplete


@finds()
def test_a_tensor_may_be_dropped_or_repointed_while_the_collective_holds_a_view():
    x, whole = torch.ones(8), torch.empty(16)
    works = [dist.all_reduce(torch.ones(8), async_op=True)]
    works.append(dist.all_gather_into_tensor(whole, x.view(8), async_op=True))
    x.data = torch.empty(0)
    for work in works:
        work.wait()


def take_a_pointer():
    def program():
        x = torch.ones(8)
        x.data_ptr()
        dist.all_reduce(x, async_op=True).wait()
        dist.all_reduce(torch.from_numpy(np.ones(8)), async_op=True).wait()

    return report_of(program)


def test_a_raw_pointer_and_a_shared_array_are_listed_as_not_seen():
    report, _ = on_ranks(take_a_pointer)
    pointer, array = report.coverage.unseen
    assert "raw pointer" in pointer and "test_touches.py" in pointer
    assert "NumPy" in array


@finds()
def test_the_checker_keeps_no_tensor_alive_until_a_collection():
    def step():
        x = torch.ones(8, requires_grad=True)
        x.square().sum().backward()
        dist.all_reduce(copy := x.grad.double())
        # Long enough for the monitor to look at this frame.
        time.sleep(0.6)
        return [weakref.ref(each.untyped_storage()) for each in (x, x.grad, copy)]

    gc.disable()
    try:
        storages = step()
        time.sleep(0.1)
        assert [each() for each in storages] == [None] * 3
    finally:
        gc.enable()
