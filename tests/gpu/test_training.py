"""Training with CUDA's kernels, streams and generator."""

import copy
import threading

import pytest
import torch
from helpers import assert_close, assert_equal, random_offsets, train
from table_servers import on_stores
from torch.utils.checkpoint import checkpoint

import sparseloom as sl

pytestmark = pytest.mark.gpu
GPU = "cuda"


class Clicks(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.features = sl.EmbeddingCollection(["user", "item"], 8, init_scale=0.5)
        self.history = sl.EmbeddingBag(8, mode="mean", table=self.features.tables["item"])
        self.head = torch.nn.Sequential(
            torch.nn.Linear(24, 16),
            torch.nn.BatchNorm1d(16, affine=False),
            torch.nn.Dropout(dropout),
            torch.nn.ReLU(),
            torch.nn.Linear(16, 1),
        )

    def forward(self, ids):
        rows = torch.cat([self.features(ids).flatten(1), self.history(ids)], 1)
        return (self.head(rows).float() - 1).square().mean()


def optimizers_of(model):
    return [torch.optim.SGD(model.parameters(), 0.05, 0.9), sl.SparseAdagrad(model, 0.05, eps=0.1)]


def batches_on(device, sizes=(64, 64, 64, 40, 64)):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(50, (size, 2), generator=generator).to(device) for size in sizes]


def on_cpu(model):
    return {key: each.cpu() for key, each in model.state_dict().items()}


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "sqrtn"])
def test_large_steps_give_the_same_bits_again_and_the_cpus_values(mode):
    offsets = random_offsets(3 * 4096, 12)
    ids = (20_000 ** torch.rand(int(offsets[-1]))).long()
    grad, results = torch.randn(4096, 3, 40), []
    for place in ("cpu", GPU, GPU):
        module = sl.EmbeddingCollection(["a", "b", "c"], 40, mode=mode, seed=1).to(place)
        optimizer = sl.SparseAdam(module, 0.01)
        for _ in range(3):
            pooled = module((ids, offsets))
            pooled.backward(grad.to(place))
            optimizer.step()
        results.append((pooled.detach().cpu(), on_cpu(module)))
    assert_equal(results[2], results[1])
    assert_close(results[1], results[0])


@pytest.mark.parametrize("ids_on", ["cpu", GPU])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
def test_a_traced_step_has_the_eager_bits_with_dropout(autocast, ids_on):
    first, results = Clicks(dropout=0.5), []
    for is_traced in (False, True):
        model = copy.deepcopy(first).to(GPU)
        optimizers = optimizers_of(model)

        def step(ids, model=model, optimizers=optimizers):
            model.zero_grad()
            with torch.autocast(GPU, autocast, enabled=autocast is not None):
                loss = model(ids)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
            return loss.detach()

        run = sl.trace(step, state=[model, *optimizers]) if is_traced else step
        torch.manual_seed(3)
        results.append(([run(ids).cpu() for ids in batches_on(ids_on)], on_cpu(model)))
    assert run.graph.nodes
    assert_equal(results[1], results[0])


def test_a_resumed_run_draws_the_same_dropout(tmp_path):
    model, batches = Clicks(dropout=0.5).to(GPU), batches_on("cpu")
    optimizers = optimizers_of(model)
    train(model, optimizers, batches[:2])
    sl.save_checkpoint(tmp_path, model, optimizers)
    train(model, optimizers, batches[2:])
    resumed = Clicks(dropout=0.5).to(GPU)
    optimizers = optimizers_of(resumed)
    sl.load_checkpoint(tmp_path, resumed, optimizers)
    train(resumed, optimizers, batches[2:])
    assert_equal(on_cpu(resumed), on_cpu(model))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("ids_on", ["cpu", GPU])
@pytest.mark.parametrize("way", ["default", "reduce-overhead", "recomputed"])
def test_torchs_wrappers_train_as_eager_code_does(way, ids_on):
    torch.compiler.reset()
    eager = Clicks().to(GPU)
    eager.head[1] = torch.nn.Identity()  # recomputing would update its statistics twice
    model = copy.deepcopy(eager)
    if way == "recomputed":
        wrapped = lambda ids: checkpoint(model, ids, use_reentrant=False)  # noqa: E731
    else:
        wrapped = torch.compile(model, mode=way)
    batches = batches_on(ids_on, [64] * 6)
    train(eager, optimizers_of(eager), batches)
    train(wrapped, optimizers_of(model), batches)
    assert_close(on_cpu(model), on_cpu(eager))


@on_stores("embedded", "shm")
def test_threads_on_busy_streams_keep_their_own_buffers(store):
    """The allocator hands freed memory out again at once, so a missing wait shows as wrong rows."""
    modules = [sl.Embedding(32, table=store.create_table(n, 32, init="zeros")) for n in "abcd"]
    ids, totals = torch.arange(20_000), {}

    def work(module, scale):
        optimizer, total = sl.SparseSGD(module.to(GPU), 1.0), 0
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(30):
                torch.cuda._sleep(2_000_000)
                rows = module(ids)
                total += rows.detach()
                (rows * scale).sum().backward()
                optimizer.step()
            totals[scale] = total.unique().tolist()

    threads = [threading.Thread(target=work, args=(m, n)) for n, m in enumerate(modules, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == {scale: [-scale * sum(range(30))] for scale in (1, 2, 3, 4)}


def test_steps_leave_no_memory_behind_on_the_gpu():
    model, used = Clicks().to(GPU), []
    optimizers = optimizers_of(model)
    for _ in range(3):
        train(model, optimizers, batches_on(GPU, [512] * 20))
        used.append(torch.cuda.memory_allocated())
    assert used[2] == used[1] > 0


def test_forked_workers_feed_pinned_batches():
    first, results = Clicks().to(GPU), []
    train(first, optimizers_of(first), batches_on("cpu"))  # CUDA is in use before the fork
    for options in ({}, {"num_workers": 2, "pin_memory": True}):
        model = copy.deepcopy(first)
        loader = torch.utils.data.DataLoader(batches_on("cpu"), batch_size=None, **options)
        train(model, optimizers_of(model), (ids.to(GPU, non_blocking=True) for ids in loader))
        results.append(on_cpu(model))
    assert_equal(results[1], results[0])


def test_an_export_of_a_whole_model_serves_other_batch_sizes(tmp_path):
    model = Clicks().to(GPU)
    train(model, optimizers_of(model), batches := batches_on(GPU))
    sl.export(model.eval(), batches[0], tmp_path / "model")
    assert_close(sl.load_model(tmp_path / "model")(batches[3]), model(batches[3]).detach())


def test_a_profile_times_copies_as_torchs_events_do():
    module, ids = sl.Embedding(64).to(GPU), torch.arange(1 << 19)
    module(ids).sum().backward()
    with sl.profile() as profile:
        rows = module(ids)
        rows.sum().backward()
    pinned = torch.empty(rows.shape).pin_memory()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    pinned.copy_(rows.detach(), non_blocking=True)
    end.record()
    end.synchronize()
    times = {row["phase"]: row["gpu_ms"] for row in profile.rows()}
    # Only the unit is checked.
    for phase in ("copy to the host", "copy to the device"):
        assert 1 / 100 < times[phase] / start.elapsed_time(end) < 100


@pytest.mark.parametrize("ids_on", ["cpu", GPU])
def test_capture_in_a_cuda_graph_is_refused(run_python, ids_on):
    source = f"""
        import torch, sparseloom as sl
        module, ids = sl.Embedding(4).cuda(), torch.arange(5, device={ids_on!r})
        before = module(ids).cpu()
        try:
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                module(ids)
        except sl.DeviceError as error:
            print(error)
        assert torch.equal(module(ids).cpu(), before)
    """
    assert "out of a CUDA graph" in run_python(source)


def test_a_full_gpu_is_an_error_that_loses_nothing(run_python):
    source = """
        import torch, sparseloom as sl
        module = sl.Embedding(64, init="zeros").cuda()
        optimizer = sl.SparseSGD(module, 1.0)
        module([1]).sum().backward()
        torch.cuda.set_per_process_memory_fraction(2**26 / torch.cuda.mem_get_info()[1])
        try:
            module(torch.arange(1 << 20))
        except (torch.OutOfMemoryError, sl.OutOfMemoryError):
            optimizer.step()
            print(module([1, 2])[:, 0].tolist())
    """
    assert run_python(source) == "[-1.0, 0.0]"


def test_a_forked_child_is_told_that_it_cannot_use_the_gpu(run_python):
    source = """
        import os, torch, sparseloom as sl
        module = sl.Embedding(4).cuda()
        before = module([1]).cpu()
        if not os.fork():
            try:
                module([1])
            except (sl.DeviceError, RuntimeError) as error:
                print(error, flush=True)
            os._exit(0)
        assert os.wait()[1] == 0 and torch.equal(module([1]).cpu(), before)
    """
    assert "spawn" in run_python(source)
