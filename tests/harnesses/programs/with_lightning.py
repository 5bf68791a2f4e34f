import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import WeightAveraging
from pytorch_lightning.plugins import MixedPrecision
from recipe import STEPS, Net, arguments, batches, combined, leave_weights, loss_of

import sparseloom as sl

EMA = {"avg_fn": torch.optim.swa_utils.get_ema_avg_fn(0.7)}


class Model(pl.LightningModule):
    """An epoch is half of the batches."""

    def __init__(self):
        super().__init__()
        self.net = Net()

    def train_dataloader(self):
        own, half = batches(self.global_rank, self.trainer.world_size), STEPS // 2
        return torch.utils.data.DataLoader(own[half * self.current_epoch :][:half], None)

    def training_step(self, ids, _):
        return loss_of(self.net, ids)

    def configure_optimizers(self):
        optimizer = combined(self)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.0)]


class RowAveraging(pl.Callback):
    def setup(self, trainer, model, stage):
        self.average = sl.AveragedModel(model, **EMA)

    def on_train_batch_end(self, trainer, model, *_):
        self.average.update_parameters(model)

    def state_dict(self):
        return self.average.state_dict()

    def load_state_dict(self, state):
        self.average.load_state_dict(state)


if __name__ == "__main__":
    folder, stop, options = arguments()
    kind = options.pop("average", None)
    callbacks = {None: [], "dense": [WeightAveraging(**EMA)], "rows": [RowAveraging()]}[kind]
    if options.pop("scaler", False):  # Lightning itself uses one only on a GPU
        options["plugins"] = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256))
    trainer = pl.Trainer(
        accelerator="cpu",
        max_epochs=2 * stop // STEPS,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        callbacks=[*callbacks, pl.callbacks.ModelCheckpoint(folder, save_last=True)],
        **options,
    )
    model, last = Model(), folder / "last.ckpt"
    trainer.fit(model, ckpt_path=last if last.exists() else None)
    leave_weights((callbacks[0].average.module if kind == "rows" else model).net, folder)
