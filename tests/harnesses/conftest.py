"""Each program in `programs/` trains the recipe's model as its harness's users would.

It takes a folder, the step before which to stop, and options as JSON. It resumes from the harness's
own checkpoint in that folder if there is one, and leaves its weights there.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ranks import environment
from recipe import STEPS

PROGRAMS = Path(__file__).with_name("programs")
LAUNCHERS = {
    "python": [],
    # Not `--standalone`, which would look for the address of this host's name.
    "torchrun": [
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"),
        *("--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
    ],
}


@pytest.fixture
def run_program(tmp_path):
    def run(name, stops=(STEPS // 2, STEPS), *, launcher="python", prefix=(), **options):
        """Runs it once for each stop, and returns the final weights."""
        variables = environment() if prefix else environment(GLOO_SOCKET_IFNAME="lo")
        for stop in stops:
            arguments = [PROGRAMS / f"{name}.py", tmp_path, str(stop), json.dumps(options)]
            command = [*prefix, sys.executable, *LAUNCHERS[launcher], *arguments]
            with (tmp_path / "log").open("w+") as log:
                streams = {"stdout": log, "stderr": log, "start_new_session": True}
                process = subprocess.Popen(command, cwd=tmp_path, env=variables, **streams)
                try:
                    status = process.wait(200)
                finally:
                    process.terminate()  # torchrun then ends its ranks
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(10)
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
            assert status == 0, (tmp_path / "log").read_text()[-6000:]
        return torch.load(tmp_path / "weights.pt")

    return run
