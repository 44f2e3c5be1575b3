"""Training and inference programs built on other people's libraries, and what checking costs them.

    torchrun --nproc-per-node 2 benchmarks/check_libraries.py [--device cuda] [--steps N] [NAME ...]

Each program runs once, and changes every few steps between unchecked, an empty dispatch mode, which
is the floor for any tool that sees each op, and checked. Its first steps, which compile, are not
timed, nor is the step after a change. The checked steps must be clean, and the results those of an
unchecked run. The tests run these programs too.
"""

import argparse
import os
import statistics
import tempfile
import time
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import graphfence
from graphfence.compat.dispatch import hide_from_dynamo
from graphfence.compat.timing import compiled_graphs
from graphfence.distributed.launch.peers import meet
from graphfence.distributed.launch.rank import share_gpus

WARM_UP = 3
ROUNDS = 3


def llama(width, layers=2):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=4 * width,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def tokens(width, device, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(4 * width, (4, width // 4), generator=generator).to(device)


def train(model, width, device, steps, tick, compiled):
    optimizer = torch.optim.AdamW(model.parameters())
    forward = torch.compile(model) if compiled else model
    for step in range(steps):
        ids = tokens(width, device, 2 * step + dist.get_rank())
        loss = forward(input_ids=ids, labels=ids).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tick(loss)


def ddp(width, device, steps, tick, compiled, folder):
    model = nn.parallel.DistributedDataParallel(llama(width).to(device))
    train(model, width, device, steps, tick, compiled)


def sharded(model, device):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp2_checkpointed(width, device, steps, tick, compiled, folder):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = llama(width).to(device)
    # One checkpoint is around a compiled graph, and one inside. Dynamo cannot trace one that has
    # transformers' attention in it, and would run the whole layer in eager.
    first, second = model.model.layers
    model.model.layers[0], second.mlp = checkpoint_wrapper(first), checkpoint_wrapper(second.mlp)
    if compiled:
        first.compile()
        second.compile()
    train(sharded(model, device), width, device, steps, tick, False)


def transformers_tp(width, device, steps, tick, compiled, folder):
    from transformers.distributed import DistributedConfig

    llama(width).save_pretrained(folder)
    dist.barrier()
    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, distributed_config=DistributedConfig(tp_plan="auto"), device_mesh=mesh
    )
    forward = torch.compile(model) if compiled else model
    with torch.no_grad():
        for step in range(steps):
            tick(forward(tokens(width, device, step)).logits.sum())


def trainer(width, device, steps, tick, compiled, folder):
    from accelerate.state import AcceleratorState

    class Ticking(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            tick(model.lm_head.weight.sum())

    rows = torch.cat([tokens(width, "cpu", seed) for seed in range(4 * steps)])
    data = [{"input_ids": row, "labels": row} for row in rows]
    options = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        use_cpu=device == "cpu",
        ddp_backend=dist.get_backend(),
        torch_compile=compiled,
        disable_tqdm=True,
    )
    run = transformers.Trainer(llama(width), options, train_dataset=data, callbacks=[Ticking()])
    run.remove_callback(transformers.PrinterCallback)
    run.train()
    run.evaluate(data[:5])
    # accelerate would else compile the models of later programs, as it was told to here.
    AcceleratorState._reset_state(reset_partial_state=True)


def accelerate(width, device, steps, tick, compiled, folder):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=device == "cpu"), llama(width)
    rows = torch.cat([tokens(width, "cpu", seed) for seed in range(2 * steps)])
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(rows, 4)
    )
    forward = torch.compile(model) if compiled else model
    for ids in batches:
        loss = forward(input_ids=ids, labels=ids).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        tick(accelerator.gather_for_metrics(loss.detach()).sum())
    accelerator.wait_for_everyone()


def pipelining(width, device, steps, tick, compiled, folder):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    block = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, device=device)
    # `block.compile()` would do nothing: Dynamo skips the frames of torch.nn's own modules.
    module = torch.compile(block) if compiled else block
    stage = PipelineStage(module, rank, ranks, next(block.parameters()).device)
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizer = torch.optim.AdamW(block.parameters())
    for _ in range(steps):
        x = torch.randn(8, width // 4, width, device=device)
        schedule.step(*[x][: rank == 0], **({"target": x} if rank == ranks - 1 else {}))
        optimizer.step()
        optimizer.zero_grad()
        tick(block.linear1.weight.sum())


def checkpoint(width, device, steps, tick, compiled, folder):
    import torch.distributed.checkpoint as dcp

    model, gloo = sharded(llama(width).to(device), device), dist.new_group(backend="gloo")
    for step in range(steps):
        saving = dcp.async_save(
            model.state_dict(), checkpoint_id=f"{folder}/{step}", process_group=gloo
        )
        train(model, width, device, 1, lambda _: None, compiled)
        saving.result()
        dcp.save(model.state_dict(), checkpoint_id=f"{folder}/latest")
        dcp.load(model.state_dict(), checkpoint_id=f"{folder}/{step}")
        tick(model.lm_head.weight.full_tensor().sum())


LIBRARIES = (ddp, fsdp2_checkpointed, transformers_tp, trainer, accelerate, pipelining, checkpoint)
PROGRAMS = {
    f"{program.__name__}{'-compiled' * compiled}": partial(program, compiled=compiled)
    for program in LIBRARIES
    for compiled in (False, True)
    if (program, compiled) != (checkpoint, True)
}


@contextmanager
def deterministic():
    """Without it Inductor tunes a GPU's reductions by timing them, so no two runs need agree."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def run(name, width, device, steps, after_step=lambda: None):
    """The value that each step ends with, and the moment at which it does."""
    values, moments, graphs = [], [], compiled_graphs()

    def tick(value):
        values.append(value.item())
        moments.append(time.perf_counter())
        after_step()

    compiled = name.endswith("-compiled")
    varies = compiled and device == "cuda"
    with tempfile.TemporaryDirectory() as own, deterministic() if varies else nullcontext():
        folder = meet().gather(own.encode())[0].decode()
        PROGRAMS[name](width, device, steps, tick, folder=folder)
        dist.barrier()
    if compiled != (compiled_graphs() > graphs):
        raise RuntimeError(f"{name} compiled {compiled_graphs() - graphs} graphs")
    torch.compiler.reset()
    return values, moments


class EmptyMode(TorchDispatchMode):
    """As cheap as a mode can be, and it leaves torch.compile on."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **(kwargs or {}))


def measure(name, width, device, steps, checked):
    hide_from_dynamo(EmptyMode.__torch_dispatch__)
    ways = (nullcontext, EmptyMode, checked)
    # For each step, the way that it runs in, and whether it is timed.
    plan = [(checked, False)] * WARM_UP
    plan += [(way, step > 0) for way in ways * ROUNDS for step in range(1 + steps)]
    coming = iter(plan[1:])
    with ExitStack() as stack:

        def after_step():
            nonlocal current
            if (way := next(coming, (current,))[0]) is not current:
                stack.close()
                stack.enter_context((current := way)())

        stack.enter_context((current := checked)())
        values, moments = run(name, width, device, len(plan), after_step)
    taken = list(
        zip(plan[1:], torch.tensor(moments, dtype=torch.float64).diff().tolist(), strict=True)
    )
    plain, floor, slowed = (
        statistics.median(seconds for step, seconds in taken if step == (way, True)) for way in ways
    )
    same = values == run(name, width, device, len(plan))[0]
    return (
        f"{name}: {plain * 1e3:.1f} ms a step, {floor / plain:.2f} times in an empty mode, "
        f"{slowed / plain:.2f} times checked, {'the same bits' if same else 'DIFFERENT RESULTS'}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(PROGRAMS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--replicas", action="store_true")
    options = parser.parse_args()
    checked = partial(graphfence.checking, replicas=options.replicas, strict=True)
    transformers.logging.disable_progress_bar()
    if options.device == "cuda":
        # These libraries take the local rank for the index of a GPU.
        if share_gpus():
            os.environ["LOCAL_RANK"] = "0"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
    for name in options.names or PROGRAMS:
        line = measure(name, options.width, options.device, options.steps, checked)
        if dist.get_rank() == 0:
            print(line, flush=True)
    dist.destroy_process_group()
