"""Every rank runs the same script, as under torchrun."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from rank_pool import on_ranks

from graphfence import LLM, GraphfenceError, InputError


def unseeded_draws():
    with LLM("random:micro", device="cpu") as llm:
        tokens = llm.generate("a", max_new_tokens=8, temperature=2).token_ids
    total = torch.ones(1)
    dist.all_reduce(total)
    return tokens, total.item()


def test_ranks_agree_with_no_seed_and_the_caller_s_group_lives_on():
    first, second = on_ranks(unseeded_draws)
    assert first == second and first[1] == 2


def different_prompts():
    with LLM("random:micro", device="cpu") as llm:
        with pytest.raises(InputError, match="different prompts"):
            llm.generate([dist.get_rank()])
        return llm.generate("a", max_new_tokens=4)


def test_ranks_that_are_asked_different_things_all_refuse():
    with LLM("random:micro", device="cpu") as llm:
        assert on_ranks(different_prompts) == [llm.generate("a", max_new_tokens=4)] * 2


def seeded_answer(llm, seed):
    return llm.generate("a", max_new_tokens=6, temperature=1, seed=seed)


def threads_in_another_order_on_each_rank():
    seeds = list(range(6))[:: 1 if dist.get_rank() else -1]
    with LLM("random:micro", device="cpu") as llm, ThreadPoolExecutor(6) as pool:
        calls = {seed: pool.submit(seeded_answer, llm, seed) for seed in seeds}
        return [calls[seed].result() for seed in range(6)]


def test_each_thread_gets_its_own_answer_whatever_the_order_on_a_rank():
    with LLM("random:micro", device="cpu") as llm:
        expected = [seeded_answer(llm, seed) for seed in range(6)]
    assert on_ranks(threads_in_another_order_on_each_rank) == [expected] * 2


def a_stream_that_only_rank_1_drops():
    with LLM("random:micro", device="cpu") as llm:
        stream = llm.stream("a" * 100, max_new_tokens=1900)
        next(stream)
        if dist.get_rank() == 1:
            del stream
        output, statistics = llm.generate("b", max_new_tokens=20), llm._engine.statistics()
        return output, statistics.used_tokens, statistics.steps, statistics.new_tokens


def test_an_abandoned_stream_leaves_at_the_same_step_on_every_rank():
    first, second = on_ranks(a_stream_that_only_rank_1_drops)
    assert first == second and first[1] == 0


def interrupted_at_different_times():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with LLM("random:micro", device="cpu") as llm:
        # The later rank may first hear that the earlier one has cancelled.
        with pytest.raises((KeyboardInterrupt, GraphfenceError)):
            timer = threading.Timer(0.2 + dist.get_rank(), os.kill, (os.getpid(), signal.SIGINT))
            timer.start()
            try:
                llm.generate(["a"] * 8, max_new_tokens=2000)
            finally:
                timer.cancel()
        output = llm.generate("a", max_new_tokens=4)
    signal.signal(signal.SIGINT, previous)
    return output


def test_the_model_works_after_ctrl_c_reached_the_ranks_at_different_steps():
    with LLM("random:micro", device="cpu") as llm:
        assert on_ranks(interrupted_at_different_times) == [llm.generate("a", max_new_tokens=4)] * 2


def one_prompt_more_on_rank_1():
    with LLM("random:micro", device="cpu") as llm, pytest.raises(InputError, match="different"):
        llm.generate(["a"] * (2 + dist.get_rank()), max_new_tokens=2)
    return True


def test_ranks_with_different_numbers_of_prompts_all_refuse():
    assert on_ranks(one_prompt_more_on_rank_1) == [True, True]


def policies_of_new_threads():
    before = set(os.listdir("/proc/self/task"))
    with LLM("random:micro", device="cpu"):
        new = set(os.listdir("/proc/self/task")) - before
        return {os.sched_getscheduler(int(thread)) for thread in new}, os.sched_getscheduler(0)


def test_gloos_threads_do_not_preempt_and_the_callers_thread_is_as_it_was():
    assert on_ranks(policies_of_new_threads) == [({os.SCHED_BATCH}, os.SCHED_OTHER)] * 2
