"""Runs the named benchmarks, or all, each in a fresh process. Leave the machine idle meanwhile."""

import os
import subprocess
import sys
from pathlib import Path

from llvmlite.binding import get_host_cpu_features, get_host_cpu_name

BENCHMARKS = (
    "tables",
    "variants",
    "raw_ids",
    "models",
    "retrieval",
    "scale",
    "growth",
    "gpu_host",
    "all_reduce",
    "two_ranks",
    "commits",
    "servers",
    "dispatch",
    "memory",
    "endless",
    "precision",
    "checkpoints",
    "background_saves",
    "hosts",
    "encryption",
    "serving",
    "service",
    "disk",
    "reader",
    "large_files",
    "file_formats",
    "startup",
)
# We ask for huge pages and keep our memory. With these, the peers' allocators do so too.
FAIR_ALLOCATOR = {
    "THP_MEM_ALLOC_ENABLE": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold=1073741824:"
    "glibc.malloc.trim_threshold=4294967296",
}
WITH_PEER_TABLES = {
    "tables",
    "gpu_host",
    "serving",
    "variants",
    "raw_ids",
    "models",
    "scale",
    "two_ranks",
}
# numpy and faiss multiply matrices in threads of their own.
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
if get_host_cpu_features().get("avx512f"):  # faiss's OpenBLAS does not know the newest CPUs
    ONE_THREAD["OPENBLAS_CORETYPE"] = "SkylakeX"

if __name__ == "__main__":
    names = sys.argv[1:] or BENCHMARKS
    if not set(names) <= set(BENCHMARKS):
        sys.exit(f"choose from {', '.join(BENCHMARKS)}")
    print(f"CPU: {get_host_cpu_name()}, {os.cpu_count()} cores")
    for name in names:
        variables = os.environ | (FAIR_ALLOCATOR if name in WITH_PEER_TABLES else {})
        variables |= ONE_THREAD if name == "retrieval" else {}
        print(f"\n## {name}\n", flush=True)
        command = [sys.executable, "-c", f"import {name}; {name}.main()"]
        subprocess.run(command, cwd=Path(__file__).parent, env=variables, check=True)
