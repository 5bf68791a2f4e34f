"""`check_op` on every built-in op."""

import copy

import pytest
import torch
from collective_reference import MODES

import sparseloom as sl
from sparseloom import ops
from sparseloom.core.op_def import ObjectReference
from sparseloom.core.trait import registered_ops, trait_of
from sparseloom.ops.aten.gradient import AtenGradient
from sparseloom.ops.aten.guards import RequireOffsets, RequireSizes, RequireZeros
from sparseloom.ops.aten.op import Aten
from sparseloom.ops.distributed.collective_comm import MaskEqual, OwnChunk, ProductGradient
from sparseloom.ops.distributed.groups import GroupBarrier
from sparseloom.ops.embedding.features import FeatureLookups, RecordFeatureGradients, SplitFeatures
from sparseloom.ops.embedding.gpups import AnchoredPullGpupsSparse
from sparseloom.ops.embedding.lookup import PooledWeightsGradient, RecordGradient
from sparseloom.ops.embedding.merged import LookupResult, MergedLookups, MergedRecords
from sparseloom.ops.optim.clipping import (
    ClampGradients,
    GradientNorms,
    GradientRows,
    ScaleGradients,
    SharedGradientNorm,
)
from sparseloom.ops.optim.dense_step import AdamStep, OptimizerStep, SGDStep
from sparseloom.ops.optim.sparse_step import (
    ApplyGradients,
    AwaitGradients,
    DiscardGradients,
    FinishStep,
    StartStep,
)
from sparseloom.ops.support.effects import MEMORY
from sparseloom.ops.table.contents import (
    TableItems,
    TableLoadState,
    TableReplace,
    TableScan,
    TableState,
)
from sparseloom.ops.table.retention import TableLives, TableLoadLives
from sparseloom.ops.table.retrieval import TableSetCounts
from sparseloom.ops.table.rows import PrefetchRows

BOTH = ("a", "b")
SLOT = torch.tensor([[1], [0], [2]])
ANCHOR = torch.empty(0)
IDS = torch.tensor([1, -1, 1, 99])
OFFSETS = torch.tensor([0, 2, 2, 3, 4])
WEIGHTS = torch.tensor([0.5, -1.0, 2.0, 3.0])
ROWS = torch.arange(12.0).view(4, 3)
GRAD = ROWS.view(2, 2, 3)
FEATURES = BOTH, ("sum", "max"), (1, 2), (True, False), (-1, 0)

EXAMPLES = [
    (ops.LocalLookupFlat(3, "a"), IDS),
    (ops.LocalUpdateFlat("a"), IDS, ROWS),
    (ops.TableLookup("a"), IDS.view(2, 2)),
    (ops.TableContains("a"), IDS),
    (ops.TableUpdate("a"), IDS, ROWS),
    (ops.TableUpdate("a", 0.5), IDS, ROWS),
    (ops.TablePut("a"), IDS, ROWS),
    (ops.TableErase("a"), IDS),
    (ops.PooledLookup(BOTH), ANCHOR, IDS.view(2, 2)),
    (ops.PooledLookup(BOTH, "max"), ANCHOR, IDS.view(2, 2)),
    (ops.PooledLookup(BOTH, "mean", padding_id=-1), ANCHOR, IDS, OFFSETS),
    (ops.PooledLookup(BOTH, "max"), ANCHOR, IDS, OFFSETS),
    (ops.PooledLookup(BOTH, "max", trains=True), ANCHOR, IDS, OFFSETS),
    (ops.PooledLookup(BOTH, "sqrtn", frozen=True), ANCHOR, IDS, OFFSETS),
    (ops.PooledLookup(BOTH, padding_id=-1, weights_grad=True), ANCHOR, IDS, OFFSETS, WEIGHTS),
    (RecordGradient(BOTH), GRAD, IDS, OFFSETS, WEIGHTS),
    (RecordGradient(BOTH, "max"), GRAD, IDS, OFFSETS, torch.zeros(2, 2, 3, dtype=torch.int32)),
    (PooledWeightsGradient(), GRAD, OFFSETS, ROWS),
    (MergedLookups(BOTH, ((1, 1), (1, 1))), IDS.view(4, 1), IDS.view(4, 1)),
    (MergedLookups(BOTH, ((1, 1), (1, 2, "mean"))), IDS.view(4, 1), IDS, OFFSETS),
    (LookupResult(BOTH), ANCHOR, IDS.view(2, 2), GRAD),
    (MergedRecords(BOTH, ((1, 2), (1, 2))), *[ROWS.view(4, 1, 3), IDS.view(4, 1)] * 2),
    (FeatureLookups(*FEATURES), ANCHOR, IDS.view(2, 2), IDS, OFFSETS),
    (RecordFeatureGradients(*FEATURES), ROWS, ROWS, IDS, IDS, OFFSETS, torch.zeros(4, 3).int()),
    (SplitFeatures(2), IDS, OFFSETS),
    (ops.TablePut("a", keep_state=True), IDS, ROWS),
    (ops.TableCounts("a"), IDS.view(2, 2)),
    (TableSetCounts("a"), IDS, OFFSETS[1:]),
    (ops.TableSample("a"), torch.tensor([0, 0.3, 0.99], dtype=torch.float64)),
    (ops.TableLogProbabilities("a", 0.5), IDS),
    (ops.TableTopK("a", 2, "cosine"), ROWS, IDS, OFFSETS),
    (GradientNorms(BOTH),),
    (ClampGradients(BOTH, -0.5, 0.5),),
    (ClampGradients(BOTH, None, 0.5, (0,)),),
    (SharedGradientNorm(BOTH, 2.0, True),),
    (GradientRows("a"),),
    (ScaleGradients(BOTH), torch.tensor(0.5)),
    (ApplyGradients(BOTH), torch.tensor([0.1, 0.2], dtype=torch.float64)),
    (StartStep(BOTH), torch.tensor([0.1, 0.2], dtype=torch.float64)),
    (FinishStep(), torch.empty(0, dtype=torch.uint8)),
    (AwaitGradients(),),
    (DiscardGradients(BOTH),),
    (ops.SparseGradientCommitClose("a", "s", -1, 0, 1, 0.1, 1.0, 3, False),),
    (ops.SparseGradientCommitClose("a", "s", 0, 0, 2, 0.1, 1.0, 3, True),),
    (TableItems("a"),),
    (PrefetchRows(BOTH), IDS, IDS.view(2, 2)),
    (TableScan("a", 2), torch.tensor(1)),
    (TableReplace("a", 7), IDS, ROWS),
    (TableState("a"),),
    (TableLoadState("a"), IDS, ROWS, torch.tensor(3)),
    (ops.TablePut("a", pin=True), IDS, ROWS),
    (ops.TableRecord("a"), IDS, torch.ones(4), torch.zeros(4)),
    (ops.TableShrink("a", 0.5, max_idle_steps=0),),
    (TableLives("a"),),
    (TableLoadLives("a"), IDS, torch.ones(4, 4, dtype=torch.int32), torch.tensor(True)),
    (ops.PullGpupsSparse(BOTH, (3, 3)), SLOT, SLOT[None]),
    (ops.PushGpupsSparse(BOTH, (3, 3)), SLOT, SLOT[None], ROWS[:3], ROWS[None, :3]),
    (AnchoredPullGpupsSparse(BOTH, (3, 3)), ANCHOR, SLOT, SLOT[None]),
    *((ops.CollectiveComm(mode, is_root=True), ROWS) for mode in MODES),
    (GroupBarrier(),),
    (ops.WarmupLocalLookupFlatCudaRegion(),),
    (SharedGradientNorm(BOTH),),
    (Aten("aten.add.Tensor", (("tensor", 0), ("tensor", 1)), (("alpha", 2),)), ROWS, ROWS[0]),
    (Aten("aten.sort.default", (("tensor", 0),)), WEIGHTS),
    (Aten("aten.view.default", (("tensor", 0), ("list", ("size", 0, 1), -1))), ROWS),
    (AtenGradient("aten.sin.default", (("tensor", 0),), (), 1), ROWS, ROWS),
    (RequireSizes(("ge", ("size", 0, 0), 2), "two rows or more"), ROWS),
    (RequireZeros("not zero"), torch.zeros(2)),
    (RequireOffsets("a"), OFFSETS, IDS),
    (MaskEqual(), ROWS.clone().requires_grad_(), ROWS, ROWS.clamp(max=5)),
    (OwnChunk(1, 2, 0, None), ROWS),
    (OwnChunk(1, 2, None, 1), ROWS),
    (OwnChunk(2, 3, 1, 0), ROWS),
    (ProductGradient(1, 4), ROWS[:1], ROWS),
]
# These need a peer, so test_collective_comm.py checks them.
BETWEEN_RANKS = {ops.RemoteSend, ops.RemoteRecv}
# A handle is new each time and good for one wait, so these have a test of their own.
WITH_HANDLES = {ops.SparseGradientCommitAsync, ops.SparseGradientCommitWait}
# `check_op` refuses an op that changes its inputs, so these are compared with torch's optimizers.
IN_PLACE = {
    AdamStep: (AdamStep(), [0.1, 0.9, 0.999, 1e-8, 0.0], torch.optim.Adam, {}),
    SGDStep: (SGDStep(True), [0.1, 0.9, 0.0], torch.optim.SGD, {"momentum": 0.9}),
    OptimizerStep: (None, None, torch.optim.RMSprop, {}),
}


def test_every_op_has_an_example():
    built_in = {op for op in registered_ops() if op.__module__.startswith("sparseloom.")}
    assert built_in == {type(op) for op, *_ in EXAMPLES} | BETWEEN_RANKS | WITH_HANDLES | {
        *IN_PLACE
    }


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("kind", IN_PLACE)
def test_steps_in_place_are_those_of_torch(kind, in_graph):
    op, settings, optimizer_kind, options = IN_PLACE[kind]
    weight, expected = ROWS.clone(), ROWS.clone()
    expected.grad = grad = ROWS.cos()
    reference = optimizer_kind([expected], lr=0.1, **options)
    if op is None:
        op = OptimizerStep(ObjectReference(optimizer_kind([weight], lr=0.1)))
        inputs = [weight, grad]
    else:
        assert sl.OpDef.from_dict(copy.deepcopy(op.to_dict())) == op
        inputs = [torch.tensor(settings, dtype=torch.float64), weight, grad, ROWS * 0]
        inputs += [ROWS * 0, torch.zeros(())] * (kind is AdamStep)
    with sl.Graph() as graph:
        sl.apply(op, *[graph.input(sl.TensorSpec.of(each)) for each in inputs])
    (node,) = graph.optimized().nodes
    assert node.op == op and MEMORY in node.effects.writes
    for _ in range(3):
        graph(*inputs) if in_graph else sl.apply(op, *inputs)
        reference.step()
    assert torch.equal(weight, expected) and not torch.equal(weight, ROWS)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: type(example[0]).__name__)
def test_rules_agree(store, example):
    def reset():
        for name in store.table_names():
            store.drop_table(name)
        for name in BOTH:
            table = store.create_table(name, 3, optimizer="adagrad", init_scale=1.0, count=True)
            table.update([1, 2, 3, -1], ROWS)
        sl.apply(RecordGradient(BOTH), GRAD, IDS.view(2, 2))

    reset()
    sl.check_op(*example, reset=reset)


def test_rules_of_the_ops_with_handles_agree(store):
    table = store.create_table("a", 3, init="zeros")
    start = ops.SparseGradientCommitAsync("a", "s", 0, 0, 1, 1.0, 2.0)
    sl.check_op(start, IDS, ROWS)  # all but its first run are repeats
    with sl.Graph() as graph:
        inputs = [graph.input(sl.TensorSpec.of(each)) for each in (IDS, ROWS)]
        following = ops.SparseGradientCommitAsync("a", "next", 0, 0, 1, 1.0, 2.0)
        graph.output(*sl.apply(ops.SparseGradientCommitWait(), *sl.apply(following, *inputs)))
    sl.sparse_gradient_commit_wait(*sl.apply(start, IDS, ROWS))
    graph(IDS, ROWS)
    assert torch.equal(table.lookup([1, 99]), -torch.stack([ROWS[0] + ROWS[2], ROWS[3]]))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: type(example[0]).__name__)
def test_an_op_declares_its_tables(example):
    op = example[0]
    named = {name for name, value in vars(op).items() if name.startswith("table")}
    assert set(trait_of(op).table_fields or ()) == named


class LookUpIn(sl.OpDef):
    where: str
    label: str = "a"


class ReleasedStyle(sl.OpDef):
    table: str


for kind, field in ((LookUpIn, "where"), (ReleasedStyle, "table")):
    sl.op_trait(kind).infer_output_attrs(lambda op: (sl.TensorSpec((2,), torch.float32),)).effects(
        lambda op: sl.Effects(reads=["table:a"])
    ).apply_on_physical_tensor(
        lambda op, field=field: sl.apply(sl.ops.TableLookup(getattr(op, field)), torch.tensor(1))
    ).fallback()
sl.op_trait(LookUpIn).table_fields("where")


@pytest.mark.parametrize("kind", [LookUpIn, ReleasedStyle])
def test_a_file_binds_the_tables_of_a_user_s_op_anew(store, tmp_path, kind):
    store.create_table("a", 2)
    other = store.create_table("other", 2)
    with sl.Graph() as graph:
        graph.output(*sl.emit(kind("a")))
    graph.save(tmp_path / "graph")
    loaded = sl.Graph.load(tmp_path / "graph", tables={"a": other})
    assert torch.equal(loaded()[0], other.lookup(1))
    assert getattr(loaded.nodes[0].op, "label", "a") == "a"


def test_a_graph_names_the_table_that_a_flat_lookup_finds_by_its_dim(store):
    store.create_table("a", 3)
    sl.check_op(ops.LocalLookupFlat(3), IDS)
    with sl.Graph() as graph:
        graph.output(*sl.apply(ops.LocalLookupFlat(3), graph.input(sl.TensorSpec.of(IDS))))
    assert list(graph.table_names()) == ["a"]


def test_a_field_that_is_merely_called_table_is_left_alone():
    assert trait_of(ReleasedStyle("log")).fields_with_tables(ReleasedStyle("log")) == ()
