"""One rank of a real job dawdles, and the metrics must name it."""

import os
import threading
import time
from unittest import mock

import pytest
import torch
from ranks import Ranks
from scrapes import Scrape, free_ports
from servers import eventually
from torch.nn.parallel import DistributedDataParallel

import sparseloom as sl

SIZE, SLOW, STEPS, DELAY = 3, 1, 4, 0.25
# On each rank, the step of the test in hand.
prepared = {}


@pytest.fixture(scope="module")
def job():
    port = free_ports()
    with mock.patch.dict(os.environ, SPARSELOOM_METRICS_PORT=str(port)):
        ranks = Ranks(SIZE)
    with ranks:
        ranks.port = port
        yield ranks


def dawdle(phase):
    if prepared["slow_in"] == phase and sl.get_rank() == SLOW:
        time.sleep(DELAY)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = sl.Embedding(4), torch.nn.Linear(4, 1)

    def forward(self, ids):
        rows = self.table(ids)
        if prepared["loop"] != "traced":
            dawdle("forward")
        return self.head(rows).sum()


def prepare(loop):
    prepared.update(loop=loop, slow_in=None)
    model = Model()
    sl.broadcast_parameters(model)
    model = DistributedDataParallel(model) if loop == "ddp" else model
    dense, sparse = torch.optim.SGD(model.parameters(), lr=0.01), sl.SparseSGD(model)

    def step(ids):
        model.zero_grad()
        loss = model(ids)
        loss.backward()
        if loop in ("averaged", "traced", "logged"):
            sl.average_gradients(model)
        dense.step()
        if loop != "traced":
            dawdle("dense step")
        sparse.step()
        if loop == "logged":
            sl.all_reduce_sum(loss.detach())

    prepared.update(
        step=sl.trace(step, state=[model, dense, sparse]) if loop == "traced" else step,
        wait=sparse.wait,
    )
    train(None)


def train(slow_in):
    prepared["slow_in"] = slow_in
    for _ in range(STEPS):
        dawdle("loading")
        prepared["step"](torch.tensor([sl.get_rank(), 7]))
    prepared["wait"]()


def lateness(job, function, *arguments):
    """The seconds by which each rank was late for a step, on average."""
    before = Scrape(job.port)
    job.run(function, *arguments)
    after = Scrape(job.port)

    def increase(name):
        return [after[name][str(rank)] - before[name][str(rank)] for rank in range(SIZE)]

    assert increase("rank_steps_total") == [STEPS] * SIZE
    return [seconds / STEPS for seconds in increase("rank_late_seconds_total")]


def assert_named(late):
    slow = late.pop(SLOW)
    assert DELAY / 2 < slow < 1.5 * DELAY and max(late) < slow / 2, (slow, late)


@pytest.mark.parametrize(
    ("loop", "phases"),
    [
        ("plain", ["forward"]),
        ("averaged", ["loading", "forward", "dense step"]),
        ("logged", ["dense step"]),
        ("traced", ["loading"]),
        ("ddp", ["loading", "forward", "dense step"]),
    ],
)
def test_the_slow_rank_is_named(job, loop, phases):
    job.run(prepare, loop)
    for phase in phases:
        assert_named(lateness(job, train, phase))


def train_beside_a_thread_that_waits_for_rank_zero():
    group = sl.new_group(range(SIZE))

    def meet():
        for _ in range(STEPS):
            time.sleep(DELAY * (sl.get_rank() == 0))
            sl.group_barrier(group)

    thread = threading.Thread(target=meet)
    thread.start()
    train("loading")
    thread.join()


def test_another_thread_s_collectives_blame_nobody(job):
    job.run(prepare, "averaged")
    assert_named(lateness(job, train_beside_a_thread_that_waits_for_rank_zero))


def test_the_group_server_names_a_rank_that_never_reaches_a_collective(job):
    job.run(prepare, "averaged")
    job.start(train, None, on=[0, 2])
    eventually(lambda: Scrape(job.port + 1)["rank_waiters"] == {str(SLOW): 2})
    job.start(train, None, on=[SLOW])
    job.results()
