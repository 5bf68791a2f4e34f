"""Saving and loading in jobs."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from helpers import assert_equal
from ranks import Ranks, on_every_rank
from training_job import Model, Training, own_batches

import sparseloom as sl


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


def resume(folder, seed):
    training = Training(sl.SparseAdam, seed=seed)
    training.model.register_buffer("own", torch.tensor(10 * seed + sl.get_rank()))
    optimizers = [training.dense, training.sparse]
    return (
        training,
        optimizers,
        sl.load_checkpoint(folder, training.model, optimizers, missing_ok=True),
    )


@on_every_rank
def test_each_rank_gets_its_own_state_back(tmp_path):
    training, optimizers, _ = resume(tmp_path, 0)
    for first in (0, 2):
        training.run(2, first)
        sl.save_checkpoint(
            tmp_path, training.model, optimizers, extra=sl.get_rank(), incremental=True
        )
    expected = torch.rand(3), training.run(3, 4)
    resumed, _, extra = resume(tmp_path, 1)
    assert extra == 0
    assert_equal((torch.rand(3), resumed.run(3, 4)), expected)


def save_two_steps(folder):
    training, optimizers, _ = resume(folder, 0)
    state = training.run(2)
    sl.save_checkpoint(folder, training.model, optimizers)
    return state


def loaded_state(folder):
    return resume(folder, 2)[0].model.state_dict()


def test_one_process_and_two_ranks_load_each_others(ranks, tmp_path):
    saved = ranks.run(save_two_steps, tmp_path / "two")[0]
    assert_equal(loaded_state(tmp_path / "two"), saved)
    saved = save_two_steps(tmp_path / "one")
    assert_equal(ranks.run(loaded_state, tmp_path / "one"), [saved, saved])


@on_every_rank
def test_a_failure_on_one_rank_is_raised_on_all(tmp_path):
    with pytest.raises(sl.InvalidArgumentError, match="share it first"):
        sl.save_checkpoint(tmp_path, Model())
    training = Training()
    with pytest.raises(sl.InvalidArgumentError, match="keep must be"):
        sl.save_checkpoint(tmp_path, training.model, keep=1 - sl.get_rank())
    sl.save_checkpoint(tmp_path, training.model)
    before = {key: value.clone() for key, value in training.run(1).items()}
    with pytest.raises(sl.CheckpointError, match="has no Adam"):
        sl.load_checkpoint(tmp_path, training.model, [training.dense][: sl.get_rank()])
    assert_equal(training.model.state_dict(), before)
    sl.load_checkpoint(tmp_path, fresh := Model())
    assert fresh.tables.tables["user"].seed == training.model.tables.tables["user"].seed


@on_every_rank
def test_an_unforeseen_failure_of_rank_0_is_raised_on_all(tmp_path):
    training = Training()
    sl.save_checkpoint(tmp_path, training.model)
    before = {key: value.clone() for key, value in training.run(1).items()}
    for target in ("zlib.crc32", "copy.deepcopy"):
        failing = mock.patch(target, side_effect=MemoryError)
        with failing if sl.get_rank() == 0 else nullcontext(), pytest.raises(MemoryError):
            sl.load_checkpoint(tmp_path, training.model)
    assert_equal(training.model.state_dict(), before)
    training.run(1)


@on_every_rank
def test_a_model_under_ddp_goes_on_and_loads_without_it(tmp_path):
    def build():
        model = torch.nn.parallel.DistributedDataParallel(Model())
        return model, [torch.optim.Adam(model.parameters()), sl.SparseAdagrad(model)]

    def run(model, optimizers, first):
        for ids, labels in own_batches(2, first):
            model.zero_grad()
            (model(ids) - labels).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
        return model.module.state_dict()

    saved, fresh, plain = build(), build(), Model()
    state = run(*saved, 0)
    sl.save_checkpoint(tmp_path, *saved)
    sl.load_checkpoint(tmp_path, plain)
    assert_equal(plain.state_dict(), state)
    sl.load_checkpoint(tmp_path, *fresh)
    assert_equal(run(*fresh, 2), run(*saved, 2))


@on_every_rank
def test_a_warm_start_with_another_kind_of_optimizer(tmp_path):
    saved, warm = Training(sl.SparseAdagrad), Training(partial(sl.SparseAdam, reset_state=True))
    saved.run(2)
    sl.save_checkpoint(tmp_path, saved.model, saved.dense)
    saved.sparse = sl.SparseAdam(saved.model, lr=0.05, reset_state=True)
    sl.load_checkpoint(tmp_path, warm.model, warm.dense)
    assert_equal(warm.run(3, 2), saved.run(3, 2))
