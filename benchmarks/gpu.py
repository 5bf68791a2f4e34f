"""On a GPU: our copies and steps beside torch's and FBGEMM's, and what prefetch and caches gain."""

import functools
import importlib.util
import sys
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from contenders import (
    Contender,
    check_agreement,
    fbgemm_step,
    sparseloom_step,
    torch_step,
    training_step,
)
from timing import Step, median_ms, print_head, print_row
from workload import (
    EPS,
    LR,
    Shape,
    batches_and_gradient,
    filled_collection,
    module_inputs,
    raw_ids_of,
    row_numbers,
)

import sparseloom as sl
from sparseloom.core.device.driver import require_cuda, torch_module
from sparseloom.core.device.transfers import Download, Upload

SIZES = [1 << 20, 16 << 20, 128 << 20]
SHAPES = [Shape(16), Shape(64), Shape(64, bag=8)]
STAGING_TARGET, STEP_TARGET = 0.8, 5.0
ROUNDS, STEPS, FILLING_BATCHES = 5, 4, 40
# With a rank for each GPU, a host has only a few cores for each.
FEW_THREADS, ALL_THREADS = 2, torch.get_num_threads()
# About 10 ms of the GPU's time.
DENSE_CYCLES = 20_000_000


def times_of(
    steps: Mapping[str, Step], rounds: int, threads: int = ALL_THREADS
) -> dict[str, float]:
    """A time lasts until the GPU is idle."""

    def finished(step: Step, number: int) -> None:
        step(number)
        torch_module().synchronize()

    timed = {who: functools.partial(finished, step) for who, step in steps.items()}
    return {who: ms[threads] for who, ms in median_ms(timed, (threads,), rounds, STEPS).items()}


def verdict(ratio: float, target: float) -> str:
    return f"{target:g}: {'met' if ratio >= target else 'missed'}"


def compare_staging(device: torch.device, size: int, rounds: int) -> None:
    """Neither side fills its pinned buffer in the timed part: a lookup writes straight into it."""
    values = torch.randn(size // 4)
    pinned = values.pin_memory() if device.type == "cuda" else values.clone()
    on_device = values.to(device)

    def download(_: int, check: bool = False) -> None:
        with Download(device) as transfer:
            array = transfer.start(on_device)
            transfer.wait()
            if check:
                np.testing.assert_array_equal(array, values.numpy())

    def upload(_: int, fill: bool = False) -> torch.Tensor:
        with Upload(device) as transfer:
            array = transfer.array(values.shape, np.float32)
            if fill:
                array[:] = values.numpy()
            return transfer.send(array)[0]

    download(0, check=True)
    torch.testing.assert_close(upload(0, fill=True).cpu(), values, rtol=0, atol=0)
    for direction, ours, theirs in (
        ("host", download, lambda _: pinned.copy_(on_device, non_blocking=True)),
        ("device", upload, lambda _: on_device.copy_(pinned, non_blocking=True)),
    ):
        our_ms, their_ms = times_of({"ours": ours, "theirs": theirs}, rounds).values()
        name, ratio = f"{size / 2**20:g} MiB to the {direction}", their_ms / our_ms
        print_row(name, our_ms, their_ms, ratio, verdict(ratio, STAGING_TARGET))


def has_fbgemm_for(device: torch.device) -> bool:
    if device.type != "cuda" or importlib.util.find_spec("fbgemm_gpu") is None:
        return False
    return importlib.import_module("fbgemm_gpu").__variant__ == "cuda"


def compare_steps(device: torch.device, shape: Shape, rounds: int) -> None:
    batches, grad = batches_and_gradient(shape, (rounds + 1) * (STEPS + 1) + 1)
    work = shape, batches, grad.to(device)
    plain, on_cpu = torch_step(*work), sparseloom_step(shape, batches, grad)
    row_wise = {"ours": sparseloom_step(*work)}
    row_wise |= {"fbgemm": fbgemm_step(*work)} if has_fbgemm_for(device) else {}
    first = check_agreement(*row_wise.values(), lambda n: on_cpu(n).to(device), tolerance=1e-4)
    # torch has no row-wise Adagrad, so it differs after a step.
    torch.testing.assert_close(plain(0).detach(), first)
    ms = times_of({**row_wise, "torch": plain}, rounds)
    ratio, peer = ms["torch"] / ms["ours"], ms.get("fbgemm")
    fbgemm = (peer, peer / ms["ours"]) if peer else ("not installed", "")
    print_row(shape, ms["ours"], ms["torch"], ratio, verdict(ratio, STEP_TARGET), *fbgemm)


def step_with_dense_layers(
    shape: Shape, batches: list[torch.Tensor], grad: torch.Tensor, depth: int
) -> Contender:
    """Takes the batches in order, the first of them twice, as the check and the timing do."""
    raw_ids = raw_ids_of(shape)
    collection = filled_collection(shape.dim, raw_ids).to(grad.device)
    inputs = module_inputs(shape, [raw_ids.gather(1, rows) for rows in [batches[0], *batches]])
    coming = sl.prefetch(inputs, collection, depth=depth)

    def forward(_: object) -> torch.Tensor:
        pooled = collection(next(coming))
        torch_module()._sleep(DENSE_CYCLES)
        return pooled

    optimizer = sl.SparseRowwiseAdagrad(collection, lr=LR, eps=EPS)
    return training_step(forward, batches, grad, optimizer)


def compare_prefetching(device: torch.device, shape: Shape, rounds: int) -> None:
    batches, grad = batches_and_gradient(shape, 2 * (rounds + 1) * (STEPS + 1) + 1)
    work = shape, batches, grad.to(device)
    steps = {str(depth): step_with_dense_layers(*work, depth) for depth in (0, 2)}
    check_agreement(*steps.values(), tolerance=0)
    steps["dense"] = lambda _: torch_module()._sleep(DENSE_CYCLES)
    for threads in (FEW_THREADS, ALL_THREADS):
        plain, ahead, dense = times_of(steps, rounds, threads).values()
        print_row(shape, threads, dense, plain, ahead, plain / ahead)


@torch.no_grad()
def compare_caches(device: torch.device, shape: Shape, rounds: int) -> None:
    """Frozen tables, once the cache has filled and been judged. All rows in use fit it."""
    raw_ids = raw_ids_of(shape)
    batches = row_numbers(shape, STEPS + 1, seed=0)
    inputs = module_inputs(shape, [raw_ids.gather(1, rows) for rows in batches])
    for threads in (FEW_THREADS, ALL_THREADS):
        torch.set_num_threads(threads)
        modules = [
            filled_collection(shape.dim, raw_ids, cache_rows=rows).to(device)
            for rows in (0, shape.rows)
        ]
        steps = {
            str(number): lambda n, own=own: own(inputs[n % len(inputs)])
            for number, own in enumerate(modules)
        }
        for number in range(FILLING_BATCHES):
            assert torch.equal(*(step(number) for step in steps.values()))
        plain, cached = times_of(steps, rounds, threads).values()
        is_active = modules[1].tables["feature0"].stats()["cache"]["is_active"]
        print_row(shape, threads, plain, cached, plain / cached, "on" if is_active else "aside")


def report(
    device: torch.device, sizes: Sequence[int], shapes: Sequence[Shape], rounds: int
) -> None:
    print_head("Copy", "Sparseloom, ms", "torch, ms", "x torch", "Target")
    for size in sizes:
        compare_staging(device, size, rounds)
    for compare, titles in {
        compare_steps: "Sparseloom, ms|torch, ms|x torch|Target|FBGEMM, ms|x FBGEMM",
        compare_prefetching: "Threads|Dense alone, ms|Step, ms|With `prefetch`, ms|Speed-up",
        compare_caches: "Threads|Lookup, ms|With `cache_rows`, ms|Speed-up|The cache",
    }.items():
        print()
        print_head("Shape", *titles.split("|"))
        for shape in shapes:
            compare(device, shape, rounds)


def main() -> None:
    try:
        require_cuda()
    except sl.DeviceError as error:
        sys.exit(f"error: {error}")
    print(f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}, {ALL_THREADS} threads\n")
    report(torch.device("cuda", 0), SIZES, SHAPES, ROUNDS)


if __name__ == "__main__":
    main()
