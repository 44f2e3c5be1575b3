"""Trains a small Llama with one of PyTorch's or transformers' ways to use several ranks."""

import argparse
import tempfile

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

GLOBAL_BATCH = 8
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("way", choices=["ddp", "fsdp2", "tp", "fsdp2+tp", "trainer"])
parser.add_argument("--dtype", default="float32")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--compile", action="store_true")
arguments = parser.parse_args()

dist.init_process_group("gloo")
world = dist.get_world_size()
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=1201,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    attention_dropout=0.1 * (arguments.way == "trainer"),
    use_cache=False,
)
model = transformers.LlamaForCausalLM(config).to(getattr(torch, arguments.dtype))
texts = torch.randint(config.vocab_size, (arguments.steps, GLOBAL_BATCH, 16))


def with_trainer():
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=GLOBAL_BATCH // 2 // world,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            learning_rate=1e-3,
            use_cpu=True,
            ddp_backend="gloo",
            save_strategy="no",
            report_to=[],
        )
        rows = [{"input_ids": text, "labels": text} for text in texts.flatten(0, 1)]
        transformers.Trainer(model, settings, train_dataset=rows).train()


def by_hand(model):
    tensor_ranks = {"tp": world, "fsdp2+tp": min(2, world)}.get(arguments.way, 1)
    shape = (world // tensor_ranks, tensor_ranks)
    mesh = dist.init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
    if "tp" in arguments.way:
        columns = ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up")
        plan = {f"{name}_proj": ColwiseParallel() for name in columns}
        plan |= {f"{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
        for layer in model.model.layers:
            parallelize_module(layer, mesh["tensor"], plan)
    if "fsdp2" in arguments.way:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh["data"])
    if arguments.way == "ddp" and world > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    if arguments.compile:
        model = torch.compile(model)
    for batch in texts:
        own = batch.chunk(shape[0])[mesh["data"].get_local_rank()]
        model(input_ids=own, labels=own).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if arguments.way == "trainer":
    with_trainer()
else:
    by_hand(model)
dist.destroy_process_group()
