"""Train one model with several processes: lazygrad launch --nproc-per-node 2 examples/data_parallel.py"""

import argparse
import os

import numpy as np

import lazygrad as torch
import lazygrad.distributed as dist
import lazygrad.nn.functional as F
from lazygrad import nn
from lazygrad.distributed.fsdp import FullyShardedDataParallel
from lazygrad.nn.parallel import DistributedDataParallel
from lazygrad.utils.data import DataLoader, DistributedSampler

FEATURES, CLASSES, BATCH = 20, 5, 32


def clusters(count):
    """Points around a centre for each class. Every rank makes the same ones, and its sampler picks its share."""
    random = np.random.default_rng(0)
    labels = np.arange(count) % CLASSES
    points = random.normal(size=(CLASSES, FEATURES))[labels] + 1.5 * random.normal(size=(count, FEATURES))
    return list(zip(points.astype(np.float32), labels, strict=True))


def train(model, dataset, epochs):
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, BATCH, sampler=sampler, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters())
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        totals = torch.zeros(2)
        for points, labels in loader:
            scores = model(points)
            loss = F.cross_entropy(scores, labels)
            optimizer.zero_grad()
            loss.backward()  # which averages the gradients over the ranks
            totals += torch.stack([loss.detach(), (scores.argmax(1) == labels).float().mean()])
            optimizer.step()
        dist.all_reduce(totals, dist.ReduceOp.AVG)  # every rank calls it, though only one reads the result
        if dist.get_rank() == 0:
            mean_loss, accuracy = (totals / len(loader)).tolist()
            print(f"epoch {epoch + 1}: loss {mean_loss:.3f}, training accuracy {accuracy:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--shard", action="store_true", help="give each rank only a piece of the model")
    parser.add_argument("--save", metavar="FILE", help="where to write the weights")
    options = parser.parse_args()

    dist.init_process_group()
    if dist.get_backend() == "nccl":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    model = FullyShardedDataParallel(network) if options.shard else DistributedDataParallel(network)
    train(model, clusters(4096), options.epochs)
    if options.save:
        weights = (model if options.shard else network).state_dict()  # gathering the shards takes every rank
        if dist.get_rank() == 0:
            torch.save(weights, options.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
