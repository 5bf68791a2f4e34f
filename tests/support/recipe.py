"""One model and its data, on tables or on `nn.Embedding`, for comparing a harness with plain torch.

Every function here takes either kind of model.
"""

import json
import sys
from pathlib import Path

import torch

import sparseloom as sl

IDS, DIM, BATCH, STEPS = 24, 4, 8, 8
FEATURES = ("user", "item")
ADAGRAD = {"lr": 0.3, "initial_accumulator_value": 0.1}


class Net(torch.nn.Module):
    """The history shares the items' table."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(5)
            self.features = sl.EmbeddingCollection(FEATURES, DIM, init_scale=0.5)
            self.history = sl.EmbeddingBag(DIM, table=self.features.tables["item"])
            self.head = torch.nn.Linear(3 * DIM, 1)

    def forward(self, ids):
        rows = [self.features(ids[:, :2]).flatten(1), self.history(ids[:, 2:])]
        return self.head(torch.cat(rows, 1))[:, 0]

    def rows(self):
        return [table.lookup(torch.arange(IDS)) for table in self.features.tables.values()]


class PlainNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        ours = Net()
        make = torch.nn.Embedding.from_pretrained
        self.user, self.item = (make(rows, freeze=False) for rows in ours.rows())
        self.head = ours.head

    def forward(self, ids):
        rows = [self.user(ids[:, 0]), self.item(ids[:, 1]), self.item(ids[:, 2:]).mean(1)]
        return self.head(torch.cat(rows, 1))[:, 0]

    def rows(self):
        return [self.user.weight.detach().clone(), self.item.weight.detach().clone()]


def weights(net):
    dense = [getattr(each, "full_tensor", each.clone)().detach() for each in net.head.parameters()]
    return [*net.rows(), *dense]


def optimizers_of(net, **options):
    if isinstance(net, PlainNet):
        sparse = torch.optim.Adagrad([net.user.weight, net.item.weight], **ADAGRAD)
        return torch.optim.Adam(net.head.parameters(), 0.02), sparse
    return torch.optim.Adam(net.parameters(), 0.02), sl.SparseAdagrad(net, **ADAGRAD, **options)


def combined(net):
    return sl.CombinedOptimizer(*optimizers_of(net))


def batches(rank=0, ranks=1):
    """The ranks' parts of each batch together are one process's batch."""
    ids = torch.randint(IDS, (STEPS, BATCH, 5), generator=torch.Generator().manual_seed(1))
    return list(ids[:, rank::ranks])


def loss_of(net, ids):
    return (net(ids).float() - (ids[:, 0] % 3) * 2).square().mean()


def plain_training(*, accumulate=1, clip=None, autocast=None, after_step=None, net=None):
    """The weights that one process of plain torch ends with. `clip` takes the parameters."""
    net = net or PlainNet()
    optimizers = optimizers_of(net)
    for number, ids in enumerate(batches(), 1):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = loss_of(net, ids) / accumulate
        loss.backward()
        if number % accumulate == 0:
            if clip:
                clip(list(net.parameters()))
            for optimizer in optimizers:
                optimizer.step()
            net.zero_grad()
            if after_step:
                after_step(net)
    return weights(net)


def by_norm(parameters):
    return torch.nn.utils.clip_grad_norm_(parameters, 0.5)


def by_value(parameters):
    torch.nn.utils.clip_grad_value_(parameters, 0.05)


def in_groups(*optimizers):
    return [each for one in optimizers for group in one.param_groups for each in group["params"]]


def arguments():
    """For a program of the harnesses' tests: its folder, where to stop, and its options."""
    return Path(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3])


def leave_weights(net, folder):
    """Every rank calls this."""
    found = weights(net)
    if sl.get_rank() == 0:
        torch.save(found, folder / "weights.pt")
