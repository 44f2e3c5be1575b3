"""Hand-offs between threads are edges, and nothing else is."""

import asyncio
import logging
import queue
import threading
import time
from concurrent import futures
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue
from threading import Lock, RLock

import pytest
import torch
import torch.distributed as dist
from checker.runs.judging import assert_judged, finds, report_of
from rank_pool import on_ranks

ops = torch.ops._c10d_functional


def by_lock(lock):
    state = []

    def give():
        with lock:
            state.append(True)

    def take():
        while True:
            with lock:
                if state:
                    return
            time.sleep(0.001)

    return give, take


def by_held_lock():
    lock = Lock()
    lock.acquire()
    return by_methods(lock, "release", "acquire")


def by_condition():
    condition, state = threading.Condition(), []

    def give():
        with condition:
            state.append(True)
            condition.notify()

    def take():
        with condition:
            condition.wait_for(lambda: state)

    return give, take


def by_queue(channel):
    return lambda: channel.put(None), lambda: channel.get()


def by_task_done():
    channel = queue.Queue()
    channel.put(None)
    return by_methods(channel, "task_done", "join")


def by_methods(meeting, give, take):
    return lambda: getattr(meeting, give)(), lambda: getattr(meeting, take)()


def by_future(future, take):
    return lambda: future.set_result(None), getattr(future, take)


HAND_OFFS = {
    "Lock": lambda: by_lock(Lock()),
    "RLock": lambda: by_lock(RLock()),
    "held Lock": by_held_lock,
    "Condition": by_condition,
    "Event": lambda: by_methods(threading.Event(), "set", "wait"),
    "Semaphore": lambda: by_methods(threading.Semaphore(0), "release", "acquire"),
    "Barrier": lambda: by_methods(threading.Barrier(2), "wait", "wait"),
    "Queue": lambda: by_queue(queue.Queue()),
    "SimpleQueue": lambda: by_queue(SimpleQueue()),
    "task_done": by_task_done,
    "Future": lambda: by_future(futures.Future(), "result"),
}


def hand_off(name, made_before):
    def program(early, meeting):
        give, take = meeting or HAND_OFFS[name]()
        x = torch.ones(8)
        work = dist.all_reduce(x, async_op=True)
        steps = (give, work.wait) if early else (work.wait, give)
        helper = threading.Thread(target=lambda: [step() for step in steps])
        helper.start()
        take()
        x.sum()
        helper.join()

    meetings = {early: HAND_OFFS[name]() if made_before else None for early in (False, True)}
    return [report_of(lambda each=each: program(*each)) for each in meetings.items()]


@pytest.mark.parametrize("made_before", [False, True], ids=["inside", "before"])
@pytest.mark.parametrize("name", HAND_OFFS)
def test_a_hand_off_carries_the_waits_before_it_and_none_after(name, made_before):
    (after_wait, before_wait), _ = on_ranks(hand_off, name, made_before)
    assert_judged(after_wait, ())
    assert_judged(before_wait, ("use-before-wait",))


@finds()
def test_each_kind_of_pool_is_an_edge():
    async def in_a_thread(task):
        await asyncio.to_thread(task)

    with futures.ThreadPoolExecutor(2) as executor, ThreadPool(2) as pool:
        for run in (
            lambda task: executor.submit(task).result(),
            lambda task: futures.wait([executor.submit(task)]),
            lambda task: list(futures.as_completed([executor.submit(task)])),
            lambda task: list(executor.map(lambda _: task(), [0])),
            lambda task: pool.apply(task),
            lambda task: pool.map(lambda _: task(), [0]),
            lambda task: list(pool.imap(lambda _: task(), [0])),
            lambda task: asyncio.run(in_a_thread(task)),
        ):
            x = torch.ones(8)
            run(dist.all_reduce(x, async_op=True).wait)
            x.add_(1)
            dist.all_reduce(x)
            run(x.sum)


@finds("use-before-wait")
def test_a_task_that_is_only_submitted_is_not_over():
    x = torch.ones(8)
    with futures.ThreadPoolExecutor(1) as executor:
        executor.submit(dist.all_reduce(x, async_op=True).wait)
        time.sleep(0.1)
        x.sum()  # fault


@finds("use-before-wait")
def test_a_thread_that_is_started_before_the_wait_does_not_know_of_it():
    def late():
        time.sleep(0.1)
        x.tolist()  # fault

    x = torch.ones(8)
    work = dist.all_reduce(x, async_op=True)
    reader = threading.Thread(target=late)
    reader.start()
    work.wait()
    reader.join()


@finds("write-in-flight")
def test_a_collective_may_not_start_before_the_thread_that_fills_it_is_joined():
    x = torch.zeros(8)
    filler = threading.Thread(target=lambda: x.fill_(1))  # fault
    filler.start()
    time.sleep(0.1)
    dist.all_reduce(x)  # fault
    filler.join()


@finds()
def test_wait_tensor_on_another_thread_counts_once_that_thread_is_joined():
    total = ops.all_reduce(torch.ones(8), "sum", dist.group.WORLD.group_name)
    waiter = threading.Thread(target=ops.wait_tensor, args=[total])
    waiter.start()
    waiter.join()
    total.sum()


@finds("use-before-wait")
def test_the_lock_inside_logging_orders_nothing():
    def wait_and_log():
        work.wait()
        logging.getLogger("check_tests").warning("over")

    x = torch.ones(8)
    work = dist.all_reduce(x, async_op=True)
    helper = threading.Thread(target=wait_and_log)
    helper.start()
    time.sleep(0.1)
    logging.getLogger("check_tests").warning("reading")
    x.sum()  # fault
    helper.join()


@finds()
def test_a_communication_thread_fed_by_queues_is_clean():
    requests, answers = queue.Queue(maxsize=2), queue.Queue()

    def serve():
        while (x := requests.get()) is not None:
            dist.all_reduce(x)
            answers.put(x)

    server, buffers = threading.Thread(target=serve), [torch.ones(8), torch.ones(8)]
    server.start()
    for x in buffers:
        requests.put(x)
    for step in range(6):
        requests.put(answers.get().fill_(step))
    requests.put(None)
    server.join()
    torch.stack(buffers).sum()


@finds()
def test_threads_that_share_a_tensor_with_no_collective_near_are_left_alone():
    x = torch.ones(8)
    dist.all_reduce(x)
    helper = threading.Thread(target=x.zero_)
    helper.start()
    x.sum()
    helper.join()


def wait_on_older_threads():
    def program():
        x = torch.ones(8)
        pool.submit(dist.all_reduce(x, async_op=True).wait).result()
        works.put(dist.all_reduce(x, async_op=True))
        waiter.join()
        x.sum()

    works = queue.Queue()
    waiter = threading.Thread(target=lambda: works.get().wait())
    waiter.start()
    with futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        return report_of(program)


def test_threads_that_are_older_than_the_block_can_wait_and_are_listed_as_not_seen():
    report, _ = on_ranks(wait_on_older_threads)
    assert_judged(report, ())
    assert report.coverage.unseen == ("the ops of a thread that was started before checking began",)


@finds("unordered-launch")
def test_a_lock_gives_two_threads_no_fixed_turns():
    def launch():
        with lock:
            dist.all_reduce(torch.ones(8))  # fault

    lock, helper = Lock(), threading.Thread(target=launch)
    helper.start()
    launch()
    helper.join()


@finds()
def test_threads_that_take_turns_or_use_their_own_tags_may_share_a_group():
    lock, turn, peer = Lock(), threading.Event(), 1 - dist.get_rank()
    message = dist.send if peer else dist.recv

    def first():
        message(torch.ones(2), peer, tag=1)
        with lock:
            dist.all_reduce(torch.ones(8))
        turn.set()

    helper = threading.Thread(target=first)
    helper.start()
    message(torch.ones(2), peer, tag=2)
    turn.wait()
    with lock:
        dist.all_reduce(torch.ones(8))
    helper.join()


@finds()
def test_each_way_into_an_event_loop_is_an_edge():
    async def main():
        loop = asyncio.get_running_loop()
        for wake in (
            lambda done: loop.call_soon_threadsafe(done.set_result, None),
            lambda done: asyncio.run_coroutine_threadsafe(finish(done), loop),
        ):
            x, done = torch.ones(8), loop.create_future()
            time.sleep(0.05 * dist.get_rank())
            future = dist.all_reduce(x, async_op=True).get_future()
            future.then(lambda _, wake=wake, done=done: wake(done))
            await done
            x.sum()

    async def finish(done):
        done.set_result(None)

    asyncio.run(main())


@finds("use-before-wait")
def test_the_collective_of_a_buffer_hook_runs_until_the_end_of_the_backward_pass():
    def hook(_, buffers):
        return [dist.all_reduce(each, async_op=True).get_future() for each in buffers.values()]

    layer = torch.nn.Linear(4, 4)
    layer.register_buffer("seen", torch.ones(3))
    model = torch.nn.parallel.DistributedDataParallel(layer)
    model._register_buffer_comm_hook(None, hook)
    loss = model(torch.ones(4)).sum()
    layer.seen.sum()  # fault
    loss.backward()


@finds("write-in-flight")
def test_a_worker_that_had_been_idle_races_with_what_follows_its_submit():
    def late():
        time.sleep(0.1)
        dist.all_reduce(x)  # fault

    x = torch.ones(8)
    with futures.ThreadPoolExecutor(1) as executor:
        executor.submit(int).result()
        time.sleep(0.05)
        executor.submit(late)
        x.zero_()  # fault
