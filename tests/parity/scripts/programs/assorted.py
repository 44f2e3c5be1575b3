"""Short programs of many kinds. The first argument names one, and `faulty` plants its fault."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FAULTY = "faulty" in sys.argv
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
batches = torch.randn(3, 8, 4)


def mlp():
    return nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 4))


def own(batch):
    return batch.tensor_split(world)[rank]


def train(model, loss_of, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()


def sampler():
    """The fault: every rank reads the first rank's share."""
    data = TensorDataset(torch.randn(32, 4), torch.randint(4, (32,)))
    shares = DistributedSampler(data, rank=0 if FAULTY else rank)
    model, criterion = DDP(mlp()), nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(model.parameters())
    for inputs, labels in DataLoader(data, 8 // world, sampler=shares, num_workers=1):
        optimizer.zero_grad()
        criterion(model(inputs), labels).backward()
        optimizer.step()


def token_mean():
    """The fault: a mean of the ranks' means, though their numbers of tokens differ."""
    model = DDP(mlp())

    def loss_of(batch):
        kept = torch.tensor([1.0, 0, 0, 1, 1, 1, 1, 1])
        total = (model(own(batch)).square().sum(1) * own(kept)).sum()
        return total / own(kept).sum() if FAULTY else total * world / kept.sum()

    train(model, loss_of)


def no_sync():
    """The fault: the last micro-batch is not synchronized either."""
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        first, last = map(own, batch.chunk(2))
        for micro_batch in (first, last) if FAULTY else (first,):
            with model.no_sync():
                model(micro_batch).square().mean().backward()
        if not FAULTY:
            model(last).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def closure():
    """The fault: the loss is a sum, which DDP's mean of the gradients does not add up."""
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in batches:

        def backward(batch=batch):
            optimizer.zero_grad()
            squares = model(own(batch)).square()
            (squares.sum() if FAULTY else squares.mean()).backward()

        optimizer.step(backward)


def zero():
    """Each rank steps some of the parameters. The fault: it does not send them to the others."""
    model = DDP(nn.Sequential(mlp(), mlp()))
    parameters = list(model.parameters())
    optimizer = torch.optim.Adam(parameters[rank::world], lr=0.01)
    for batch in batches:
        model.zero_grad()
        model(own(batch)).square().mean().backward()
        optimizer.step()
        for index, parameter in enumerate([] if FAULTY else parameters):
            dist.broadcast(parameter.data, index % world)


def reducing_optimizer():
    """The optimizer averages the gradients within its step. The fault: it forgets one."""

    class Averaging(torch.optim.Optimizer):
        def step(self):
            for index, parameter in enumerate(self.param_groups[0]["params"]):
                if index or not FAULTY:
                    dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
                parameter.data -= 1e-5 * parameter.grad

    model = mlp()
    train(model, lambda batch: model(own(batch)).square().mean(), Averaging(model.parameters(), {}))


def no_optimizer():
    """One backward pass. The fault: the gradients are summed."""
    model = mlp()
    model(own(batches[0])).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad, dist.ReduceOp.SUM if FAULTY else dist.ReduceOp.AVG)


def by_hand():
    """Steps without an optimizer. The fault: the summed gradient is not divided."""
    model = mlp()
    model(own(batches[0])).square().mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.data -= 0.1 * parameter.grad / (1 if FAULTY else world)


def between_modules():
    """More calls than are recorded. The fault: each rank subtracts its own mean."""
    first, second = mlp(), mlp()
    for batch in torch.randn(100, 8, 4):
        hidden = first(own(batch))
        second(hidden - FAULTY * hidden.mean(0))


def masked_embedding():
    """A vocabulary-parallel embedding. The fault: other ranks' words are not masked."""
    table, ids = own(torch.randn(8, 4)), torch.tensor([0, 7, 3, 4, 6, 1])
    embedding = nn.Embedding.from_pretrained(table, freeze=False)

    def loss_of(_):
        local = ids - rank * len(table)
        is_own = (local >= 0) & (local < len(table)) | FAULTY
        rows = embedding(local.clamp(0, len(table) - 1)) * is_own[:, None]
        dist.all_reduce(rows.data)
        return rows.square().mean()

    train(embedding, loss_of)


def convolutions():
    """Large enough for rounding to flip ReLUs and maxima. The fault: a gradient is 5% too large."""
    blocks = [(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for _ in range(3)]
    model = DDP(nn.Sequential(*(layer for block in blocks for layer in block)))
    model.module[6].weight.register_hook(lambda g: g * (1.05 if FAULTY and world > 1 else 1))
    optimizer = torch.optim.Adam(model.parameters())
    for images in torch.randn(5, 16, 16, 32, 32):
        optimizer.zero_grad()
        model(own(images)).square().mean().backward()
        optimizer.step()


def autocast():
    """Inductor fuses what eager rounds to bfloat16. The fault: the gradients are summed."""
    model = nn.Sequential(mlp(), nn.LayerNorm(4), nn.Dropout(0.1), mlp())
    compiled = torch.compile(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in batches:
        with torch.autocast("cpu"):
            compiled(own(batch)).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, dist.ReduceOp.SUM if FAULTY else dist.ReduceOp.AVG)
        optimizer.step()
        optimizer.zero_grad()


def pipeline():
    """Each rank's stage numbers its layers from 0. The fault: the gradient sent back is doubled."""
    layers = [nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh()) for _ in range(4)]
    stage = nn.Sequential(*layers[rank * 4 // world : (rank + 1) * 4 // world])
    del layers
    optimizer = torch.optim.SGD(stage.parameters(), lr=0.1)
    for batch in batches:
        given = batch.clone()
        if rank:
            dist.recv(given, rank - 1)
        output = stage(given.requires_grad_())
        if rank == world - 1:
            output.square().mean().backward()
        else:
            dist.send(output.detach(), rank + 1)
            dist.recv(gradient := torch.empty_like(output), rank + 1)
            output.backward(gradient)
        if rank:
            dist.send(given.grad * (1 + FAULTY), rank - 1)
        optimizer.step()
        optimizer.zero_grad()


def handle():
    """A module returns its all-reduce's handle. The fault: the output is read before the wait."""

    class Row(nn.Module):
        def forward(self, x):
            output = own(x.T).T @ own(batches[0, :4])
            return output, dist.all_reduce(output, async_op=True)

    row = Row()
    for batch in batches:
        output, work = row(batch)
        if not FAULTY:
            work.wait()
        print(output.sum())
        work.wait()


def late_wait():
    """The fault: the optimizer steps while the gradients' all-reduce is still running."""
    model = nn.Linear(4, 4, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        model(own(batch)).square().mean().backward()
        work = dist.all_reduce(model.weight.grad, dist.ReduceOp.AVG, async_op=True)
        if not FAULTY:
            work.wait()
        optimizer.step()
        work.wait()
        optimizer.zero_grad()


def turns():
    """Ranks take whole batches in turns, more than are recorded. The fault: rank 1's weights."""
    model = mlp().requires_grad_(False)
    model[2].bias += FAULTY and rank == 1
    for batch in torch.randn(400, 8, 4)[rank::world]:
        model(batch)


def exchange():
    """Rows travel to other ranks and back. The fault: they come back to the wrong rank."""

    class Exchange(nn.Module):
        def forward(self, x):
            parts = [torch.empty_like(x) for _ in range(world)]
            dist.all_gather(parts, x.tanh())
            return parts[(rank + FAULTY) % world]

    Exchange()(own(batches[0]))


def vocabulary():
    """A vocabulary-parallel head. The fault: each rank normalizes over its own words."""

    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("weight", own(torch.randn(9, 4)))

        def forward(self, x):
            scores = F.linear(x, self.weight).exp()
            total = scores.sum(1, keepdim=True)
            if not FAULTY:
                dist.all_reduce(total)
            return {"probabilities": scores / total}

    Head()(batches[0])


def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"), use_orig_params=True)
    train(model, lambda batch: model(own(batch)).square().mean() * (1 + FAULTY * rank))


def checkpointed():
    """The fault: the second block sees each rank's own mean."""
    from torch.utils.checkpoint import checkpoint

    blocks = DDP(nn.Sequential(mlp(), mlp()))
    head = mlp().requires_grad_(False)

    def loss_of(batch):
        hidden = blocks(own(batch))
        hidden = hidden - FAULTY * hidden.mean(0)
        return checkpoint(head, hidden, use_reentrant=False).square().mean()

    train(blocks, loss_of)


def miscompiled(graph, _):
    for node in graph.graph.nodes:
        if FAULTY and node.target is torch.tanh:
            node.target = torch.sin
    graph.recompile()
    return graph


def compiled_module():
    """The fault, here and below: the compiler turns tanh into sin."""
    model = DDP(torch.compile(mlp(), backend=miscompiled, fullgraph=True))
    train(model, lambda batch: model(own(batch)).square().mean())


def compiled_in_place():
    model = nn.Sequential(mlp(), mlp())

    class Block(nn.Module):
        def forward(self, x):
            return torch.tanh(x)

    model.insert(1, Block())
    model[1].compile(backend=miscompiled)
    for batch in batches:
        model(own(batch))


def compiled_step():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend=miscompiled)
    def step(batch):
        loss = model(batch).square().mean()
        loss.backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for batch in batches:
        step(own(batch))


globals()[sys.argv[1]]()
dist.destroy_process_group()
