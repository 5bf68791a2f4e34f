import pytest
import pytorch_lightning as pl
import torch
from helpers import assert_close, assert_equal
from recipe import (
    Net,
    PlainNet,
    batches,
    by_norm,
    by_value,
    combined,
    loss_of,
    plain_training,
    weights,
)
from torch.optim import swa_utils

DDP = {"strategy": "ddp", "devices": 2}
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}


@pytest.mark.parametrize(
    ("options", "plain"),
    [
        (
            {**DDP, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2},
            {"clip": by_norm, "accumulate": 2},
        ),
        (
            {**DDP, "strategy": "ddp_spawn", "gradient_clip_val": 0.05}
            | {"gradient_clip_algorithm": "value"},
            {"clip": by_value},
        ),
    ],
    ids=["norm and accumulation", "spawn and value"],
)
def test_clipping_and_accumulation(run_program, options, plain):
    assert_close(run_program("with_lightning", **options), plain_training(**plain))


@pytest.mark.parametrize(
    ("options", "dtype"),
    [({"precision": "bf16-mixed"}, torch.bfloat16), ({"scaler": True}, torch.float16)],
)
def test_mixed_precision(run_program, options, dtype):
    found = run_program("with_lightning", gradient_clip_val=0.5, **DDP, **options)
    rounding = torch.finfo(dtype).eps
    expected = plain_training(clip=by_norm, autocast=dtype)
    torch.testing.assert_close(found, expected, rtol=rounding, atol=rounding)


@pytest.mark.parametrize("kind", ["dense", "rows"])
def test_weight_averaging(run_program, kind):
    net = PlainNet()
    average = swa_utils.AveragedModel(net, avg_fn=swa_utils.get_ema_avg_fn(0.7))
    latest = plain_training(net=net, after_step=average.update_parameters)
    expected = weights(average.module)
    expected[:2] = latest[:2] if kind == "dense" else expected[:2]
    assert_close(run_program("with_lightning", average=kind, **DDP), expected)


class Automatic(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, ids, _):
        return loss_of(self.net, ids)

    def configure_optimizers(self):
        return combined(self)


def loader():
    return torch.utils.data.DataLoader(batches(), None)


def test_stochastic_weight_averaging_saves_the_latest_rows(tmp_path):
    averaging = pl.callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=1)
    trainer = pl.Trainer(max_epochs=5, callbacks=averaging, default_root_dir=tmp_path, **QUIET)
    with pytest.warns(RuntimeWarning, match="takes the model's latest rows"):
        trainer.fit(model := Automatic(), loader())
    saved = averaging.state_dict()["average_model_state"]
    assert_equal(saved["net.history.rows"], model.net.history.table.items()[1])


class Adversaries(pl.LightningModule):
    """Each loss reaches both models, and `toggle_optimizer` keeps it from one."""

    def __init__(self, kind):
        super().__init__()
        self.nets, self.automatic_optimization = torch.nn.ModuleList([kind(), kind()]), False

    def training_step(self, ids, _):
        for factor, optimizer in enumerate(self.optimizers(), 1):
            self.toggle_optimizer(optimizer)
            self.manual_backward(factor * sum(loss_of(net, ids) for net in self.nets))
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [combined(net) for net in self.nets]


def test_toggling_optimizers_freezes_the_others_tables():
    models = [Adversaries(kind) for kind in (Net, PlainNet)]
    for model in models:
        pl.Trainer(max_epochs=1, enable_checkpointing=False, **QUIET).fit(model, loader())
    assert_close(*[[weights(net) for net in model.nets] for model in models])
