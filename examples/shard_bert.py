"""Shards transformers' BERT and trains it: each step has the whole model's loss.

torchrun --nproc-per-node 2 examples/shard_bert.py
"""

import copy

import torch
import torch.distributed as dist
from transformers import BertConfig, BertForSequenceClassification

import graphfence


def bert_plan(heads):
    column = {"style": "column", "heads": heads}
    return {
        "bert.embeddings.word_embeddings": "vocabulary",
        "bert.encoder.layer.*.attention.self.query": column,
        "bert.encoder.layer.*.attention.self.key": column,
        "bert.encoder.layer.*.attention.self.value": column,
        "bert.encoder.layer.*.attention.output.dense": {"style": "row", "heads": heads},
        "bert.encoder.layer.*.intermediate.dense": "column",
        "bert.encoder.layer.*.output.dense": "row",
    }


def train(model, tokens, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    losses = []
    for _ in range(4):
        loss = model(tokens, labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main():
    # The same seed on every rank, and eval() for no dropout, so that the losses can be compared.
    torch.manual_seed(0)
    config = BertConfig(
        num_hidden_layers=2, num_attention_heads=5, hidden_size=80, intermediate_size=131
    )
    whole = BertForSequenceClassification(config).eval()
    sharded = graphfence.parallelize(copy.deepcopy(whole), bert_plan(config.num_attention_heads))
    tokens, labels = torch.randint(config.vocab_size, (4, 8)), torch.tensor([0, 1, 1, 0])

    losses = train(sharded, tokens, labels)
    torch.testing.assert_close(losses, train(whole, tokens, labels), rtol=1e-4, atol=0)
    print(f"rank {dist.get_rank()} has the whole model's losses, ending in {losses[-1]:.4f}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
