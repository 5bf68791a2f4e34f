"""Holds the trainer's ranks after the first epoch, until they are stopped or killed.

Otherwise a job could finish before a slow test has sent its signal. See `ranks.holding_ranks`.
"""

import os
import time

if "RANK" in os.environ:
    from sparseloom.cli.trainer.loop import _Training

    train_rest_of_epoch = _Training._train_rest_of_epoch

    def hold_and_train(training, work):
        if len(training._progress.epochs) == 1:
            while not training._stop_requests.agreed():
                time.sleep(0.01)
        train_rest_of_epoch(training, work)

    _Training._train_rest_of_epoch = hold_and_train
