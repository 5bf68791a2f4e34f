"""Assertions and small models that several test files share."""

from contextlib import contextmanager

import pytest
import torch

import sparseloom as sl
from sparseloom.comm.collectives.modes import COLLECTIVES

EXTREME_IDS = [-(2**63), -2, -1, 0, 2**63 - 1]
OPTIMIZERS = {
    "sgd": sl.SparseSGD,
    "adagrad": sl.SparseAdagrad,
    "rowwise_adagrad": sl.SparseRowwiseAdagrad,
    "adam": sl.SparseAdam,
    "ftrl": sl.SparseFTRL,
}
VOCABULARY = 30


def assert_equal(actual, expected):
    if not _plainly_equal(actual, expected):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def _plainly_equal(first, second):
    """Far quicker than `assert_close`, which decides all other cases and words the failure."""
    if type(first) is not type(second):
        return False
    if type(first) in (tuple, list):
        return len(first) == len(second) and all(map(_plainly_equal, first, second))
    if type(first) is torch.Tensor:
        kinds = {(each.dtype, each.device, each.layout) for each in (first, second)}
        return len(kinds) == 1 and first.layout == torch.strided and torch.equal(first, second)
    return type(first) is int and first == second


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@contextmanager
def unchanged(*tables):
    def contents():
        return [(*table.items(), table.stats()["steps"]) for table in tables]

    before = contents()
    yield
    assert_equal(contents(), before)


@contextmanager
def refused(message, *tables, error=sl.InvalidArgumentError):
    """The block raises an error that matches `message`, and changes none of the tables."""
    with unchanged(*tables), pytest.raises(error, match=message):
        yield


def random_ids(*shape):
    return torch.randint(VOCABULARY, shape)


def random_offsets(bags, longest=4):
    """bags + 1 offsets, with some bags empty."""
    return torch.nn.functional.pad(torch.randint(longest + 1, (bags,)).cumsum(0), (1, 0))


def weight_of(table):
    """What a torch embedding with the table's first rows would hold."""
    return table.lookup(torch.arange(VOCABULARY))


def torch_twin(module, **options):
    return torch.nn.Embedding.from_pretrained(weight_of(module.table), freeze=False, **options)


class Model(torch.nn.Module):
    def __init__(self, embedding=None):
        super().__init__()
        self.embedding = sl.Embedding(4, init_scale=0.5) if embedding is None else embedding
        self.head = torch.nn.Linear(4, 1)

    def forward(self, ids):
        return (self.head(self.embedding(ids)).float() - 1).square().mean()

    def twin(self, **options):
        """The same model on `torch.nn.Embedding`."""
        twin = Model(torch_twin(self.embedding, **options))
        twin.head.load_state_dict(self.head.state_dict())
        return twin

    def assert_matches(self, twin):
        assert_close(weight_of(self.embedding.table), twin.embedding.weight.detach())
        assert_close(self.head.state_dict(), twin.head.state_dict())


def train(model, optimizers, batches, schedulers=()):
    for batch in batches:
        for optimizer in optimizers:
            optimizer.zero_grad()
        model(batch).backward()
        for each in (*optimizers, *schedulers):
            each.step()


def assert_collectives_as_on_the_cpu(device, width=6, is_ordered=True):
    torch.manual_seed(sl.get_rank())
    for name in COLLECTIVES:
        values, results = torch.randn(6, width), []
        for place in ("cpu", device):
            x = values.to(place, copy=True).requires_grad_()
            y = getattr(sl, name)(x)
            assert y.device == x.device, name
            (y * 3).sum().backward()
            results.append([y.detach().cpu(), None if x.grad is None else x.grad.cpu()])
        (assert_equal if is_ordered else assert_close)(results[1][0], results[0][0])
        assert_close(results[1][1], results[0][1])


def assert_ranks_train_as_on_the_cpu(device):
    results = []
    for place in ("cpu", device):
        torch.manual_seed(sl.get_rank())
        model = Model(sl.Embedding(4, init_scale=0.5, cache_rows=16)).to(place)
        sl.broadcast_parameters(model)
        optimizers = [torch.optim.SGD(model.parameters(), 0.1), sl.SparseAdagrad(model, 0.1)]
        for _ in range(4):
            model.zero_grad()
            model(torch.randint(8, (4,)).to(place)).backward()
            sl.average_gradients(model)
            sl.clip_grad_norm_(model, 0.5)
            for optimizer in optimizers:
                optimizer.step()
        results.append([model.head.weight.detach().cpu(), *model.embedding.table.items()])
    assert_close(results[1], results[0])
    assert len(sl.all_gather(model.head.weight.detach()).cpu().unique(dim=0)) == 1
