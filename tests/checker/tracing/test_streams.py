"""Streams, events, host copies and the caching allocator, on one rank."""

from functools import partial

import pytest
import torch
from checker.runs.judging import finds
from torch import nn
from torch.utils.checkpoint import checkpoint

on_gpu = partial(finds, ranks=1, device="cuda")


def filled_on_a_side_stream():
    x, side = torch.zeros(1024, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x.fill_(1)
    return x, side


@on_gpu("stream-race")
def test_a_read_with_no_edge_is_a_race():
    x, _ = filled_on_a_side_stream()
    x.sum()  # fault


@on_gpu()
def test_each_way_to_wait_for_a_stream_is_an_edge():
    def generic_event(side):
        event = torch.Event()
        event.record(side)
        event.synchronize()

    def generic_poll(side):
        event = torch.Event()
        event.record(side)
        poll(event)

    def poll_as_accelerator(side):
        with torch.cuda.stream(side):
            poll(torch.accelerator.current_stream())

    def poll(queryable):
        while not queryable.query():
            pass

    def blocking_copy(side):
        with torch.cuda.stream(side):
            torch.ones(1, device="cuda").item()

    for wait in (
        torch.cuda.current_stream().wait_stream,
        lambda side: side.record_event().wait(),
        lambda side: side.record_event().synchronize(),
        lambda side: side.synchronize(),
        lambda side: torch.cuda.synchronize(),
        lambda side: torch.accelerator.synchronize(),
        lambda side: poll(side.record_event()),
        poll,
        generic_event,
        generic_poll,
        poll_as_accelerator,
        blocking_copy,
    ):
        x, side = filled_on_a_side_stream()
        wait(side)
        x.sum()


@on_gpu("stream-race")
def test_an_event_orders_only_what_came_before_it():
    x, side = filled_on_a_side_stream()
    event = side.record_event()
    with torch.cuda.stream(side):
        x.add_(1)  # fault
    event.wait()
    x.sum()  # fault


@on_gpu("stream-race")
def test_an_event_holds_only_its_latest_record():
    x, side = filled_on_a_side_stream()
    event = side.record_event()
    event.record(torch.cuda.Stream())
    event.wait()
    x.sum()  # fault


@on_gpu("stream-race")
def test_synchronizing_one_stream_does_not_wait_for_another():
    x, _ = filled_on_a_side_stream()
    torch.ones(1, device="cuda").item()
    x.sum()  # fault


@on_gpu()
def test_two_streams_may_write_interleaved_columns():
    x, side = torch.zeros(8, 8, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        x[:, ::2].fill_(1)
    x[:, 1::2].fill_(2)
    side.synchronize()


@on_gpu("stream-race")
def test_the_host_may_not_read_a_non_blocking_copy_at_once():
    host = torch.ones(8, device="cuda").to("cpu", non_blocking=True)
    host.tolist()  # fault


@on_gpu("stream-race")
def test_the_host_may_not_refill_a_pinned_buffer_that_is_being_copied():
    host = torch.ones(8).pin_memory()
    host.to("cuda", non_blocking=True)
    host.zero_()  # fault


@on_gpu()
def test_host_copies_that_are_waited_for_or_staged_are_clean():
    pageable = torch.ones(8)
    device = pageable.to("cuda", non_blocking=True)
    pageable.zero_()
    pinned = device.to("cpu", non_blocking=True)
    torch.cuda.current_stream().synchronize()
    pinned.add_(1)
    device.copy_(pinned)
    pinned.zero_()


@on_gpu("stream-race")
def test_memory_that_a_side_stream_made_is_not_its_to_reuse_while_another_reads_it():
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(1 << 20, device="cuda")
    torch.cuda.current_stream().wait_stream(side)
    x.sum()  # fault
    del x
    with torch.cuda.stream(side):
        torch.zeros(1 << 20, device="cuda")  # fault


@on_gpu()
def test_a_prefetcher_that_records_its_stream_is_clean():
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    data = torch.utils.data.DataLoader(torch.ones(64, 1024), batch_size=8, pin_memory=True)
    for batch in data:
        with torch.cuda.stream(side):
            x = batch.to("cuda", non_blocking=True)
        main.wait_stream(side)
        x.record_stream(main)
        x.sum().item()


@on_gpu()
def test_autograd_orders_the_streams_of_its_backward_pass():
    layers, side = [nn.Linear(64, 64, device="cuda") for _ in range(2)], torch.cuda.Stream()
    main = torch.cuda.current_stream()
    for _ in range(3):
        x = layers[0](torch.ones(8, 64, device="cuda"))
        side.wait_stream(main)
        with torch.cuda.stream(side):
            y = layers[1](x)
        main.wait_stream(side)
        y.sum().backward()
        torch.optim.SGD(nn.ModuleList(layers).parameters(), lr=0.1).step()


@on_gpu("stream-race")
def test_a_custom_op_is_judged_by_its_schema():
    @torch.library.custom_op("check_tests::stream_bump", mutates_args=["x"])
    def bump(x: torch.Tensor) -> None:
        torch.cuda._sleep(1)

    x, _ = filled_on_a_side_stream()
    bump(x)  # fault


@on_gpu()
def test_an_exception_survives_the_tensors_and_events_that_it_frees():
    def shared():
        x = torch.zeros(8).pin_memory().cuda(non_blocking=True)
        x.record_stream(torch.cuda.Stream())
        return x

    with pytest.raises(KeyError, match="absent"):
        print(shared(), torch.cuda.current_stream().record_event(), {}["absent"])


@on_gpu()
def test_checkpointing_may_stop_early_inside_a_custom_function():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, gradient):
            return 2 * context.saved_tensors[0] * gradient

    x = torch.ones(8, device="cuda", requires_grad=True)
    checkpoint(lambda x: Square.apply(x + 1), x, use_reentrant=False).sum().backward()
    assert x.grad.tolist() == [4] * 8


@on_gpu()
def test_a_backward_hooks_exception_reaches_the_caller():
    hidden = torch.ones(8, device="cuda", requires_grad=True) * 2
    hidden.register_hook(lambda _: {}["absent"])
    with pytest.raises(KeyError, match="absent"):
        (hidden * hidden).sum().backward()
