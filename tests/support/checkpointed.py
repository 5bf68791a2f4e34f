"""Tables and models for the tests of checkpoints, and all that can be seen of them."""

import contextlib
import copy
import pickle
import threading
from unittest import mock

import torch
from helpers import Model, random_ids, train

import sparseloom as sl
from sparseloom.store.checkpoints.manifest import read_manifest
from sparseloom.store.transfer import copier

NO_MODEL = torch.nn.Module()


def save(folder, *tables, **options):
    return sl.save_checkpoint(folder, NO_MODEL, tables=dict(enumerate(tables)), **options)


def load(folder, *tables):
    return sl.load_checkpoint(folder, NO_MODEL, tables=dict(enumerate(tables)))


def contents(table):
    """Rows, optimizer state, counters, seed and ages. The table itself is not changed."""
    twin = pickle.loads(pickle.dumps(table)).__getstate__()
    return twin["items"], twin["state"], twin["lives"], table.seed, table.stats()["steps"]


def base_of(version):
    base = read_manifest(version)[0].base
    return base and base.name


def row_bytes(version):
    return sum(path.stat().st_size for path in version.glob("rows-*"))


def churn(table, seed, steps=5, ids=200):
    """Updates, erasures and puts, which depend on the seed alone."""
    generator = torch.Generator().manual_seed(seed)

    def some(count):
        return (torch.randint(ids, (count,), generator=generator) - ids // 2) * (2**55 + 1)

    for _ in range(steps):
        table.update(some(20), torch.randn(20, table.dim, generator=generator))
        table.erase(some(3))
        table.put(some(2), torch.randn(2, table.dim, generator=generator))


class Learner:
    """A small model with its optimizers, on a table of `store` if one is given."""

    def __init__(self, store=None, seed=0):
        torch.manual_seed(seed)
        table = store.create_table(f"learner{seed}", 4) if store is not None else None
        self.model = Model(sl.Embedding(4, table=table))
        self.table = self.model.embedding.table
        self.optimizers = [torch.optim.Adam(self.model.parameters()), sl.SparseAdam(self.model)]
        self.table.put(torch.arange(100, 400), torch.randn(300, 4))
        self.step()

    def step(self):
        train(self.model, self.optimizers, [random_ids(8)])
        self.table.erase(torch.randint(100, 400, (1,)))
        return self

    def save(self, folder, **options):
        return sl.save_checkpoint(folder, self.model, self.optimizers, **options)

    def load(self, path, **options):
        return sl.load_checkpoint(path, self.model, self.optimizers, **options)

    def state(self):
        dense = self.model.head.state_dict(), self.optimizers[0].state_dict()["state"]
        return copy.deepcopy(dense), contents(self.table), torch.get_rng_state()


@contextlib.contextmanager
def saves_held():
    """No save gets a row until the block ends. Yields an event that is set once one has asked."""
    ask, has_asked, is_free = copier.ask, threading.Event(), threading.Event()

    def wait_and_ask(shard, op, fields):
        if op == "pieces" and threading.current_thread().name == "sparseloom-save":
            has_asked.set()
            assert is_free.wait(120)
        return ask(shard, op, fields)

    with mock.patch.object(copier, "ask", wait_and_ask):
        try:
            yield has_asked
        finally:
            is_free.set()
