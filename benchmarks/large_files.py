"""How the time and memory of `sparseloom train` grow from 1 to 10 million Criteo-shaped rows."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from click_logs import write_click_log

SIZES = (1_000_000, 10_000_000)


def train(data: Path, out: Path) -> tuple[float, int]:
    return measured("train", data, "--format=criteo", "--epochs=1", "--out", out)


def measured(*arguments: str | Path) -> tuple[float, int]:
    """A command's seconds from start to exit, and the peak of its resident bytes."""
    command, started = [sys.executable, "-m", "sparseloom", *arguments], time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return time.perf_counter() - started, 1024 * usage.ru_maxrss


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        data, times = Path(scratch, "log.tsv"), []
        train(write_click_log(data, 5_000), Path(scratch, "warm-up"))
        print("| Rows | File, MB | Seconds | Peak, MB | Tables, MB | The rest, MB | AUC |")
        print("|---|---|---|---|---|---|---|")
        for rows in SIZES:
            out = Path(scratch, str(rows))
            seconds, peak = train(write_click_log(data, rows), out)
            metrics = json.loads((out / "metrics.json").read_text())
            tables = sum(table["bytes"] for table in metrics["tables"])
            sizes = " | ".join(f"{size / 1e6:,.0f}" for size in (peak, tables, peak - tables))
            file = f"{data.stat().st_size / 1e6:,.0f}"
            print(f"| {rows:,} | {file} | {seconds:.1f} | {sizes} | {metrics['auc']:.3f} |")
            times.append(seconds)
    print(f"\nTime grew {times[1] / times[0]:.1f} times (target: at most 11)")
