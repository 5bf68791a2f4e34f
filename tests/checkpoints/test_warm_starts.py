"""Loading into a model that has changed."""

import copy
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from checkpointed import base_of, contents
from helpers import assert_equal
from ranks import Ranks, on_every_rank
from stored_job import StoredJob
from table_servers import on_stores
from torch.nn import Linear, ModuleDict
from torch.optim.lr_scheduler import ExponentialLR

import sparseloom as sl
from sparseloom.imperative.checkpoints import saving
from sparseloom.store.checkpoints.manifest import read_manifest

IDS = torch.arange(12)


class Job:
    """Each feature and layer learns by itself, so that one's presence does not change another."""

    def __init__(self, features="ab", layers="xy", seed=0, dense=torch.optim.Adam, groups=False):
        torch.manual_seed(seed)
        if isinstance(features, str):
            features = {name: sl.Feature(2, count=True) for name in features}
        if isinstance(layers, str):
            layers = {name: Linear(2, 2) for name in layers}
        self.model = ModuleDict({"sparse": sl.EmbeddingDict(features), **layers})
        self.tables, self.layers = self.model["sparse"].tables, layers
        by_layer = [{"params": each.parameters()} for each in layers.values()]
        self.dense = dense(by_layer if groups else self.model.parameters(), lr=0.1)
        self.optimizer = sl.CombinedOptimizer(self.dense, sl.SparseAdam(self.model, lr=0.1))
        self.scheduler = ExponentialLR(self.optimizer, 0.5)
        self.parts = [self.optimizer, self.scheduler]

    def train(self, steps=2):
        for step in range(steps):
            self.optimizer.zero_grad()
            found = self.model["sparse"](dict.fromkeys(self.tables, IDS[step:] // 2))
            outputs = [e(torch.ones(e.in_features)) for e in self.layers.values()]
            sum((each - 1).square().sum() for each in [*found.values(), *outputs]).backward()
            self.optimizer.step()
            self.scheduler.step()
        return self

    def save(self, folder, **options):
        return sl.save_checkpoint(folder, self.model, self.parts, **options)

    def load(self, folder, **options):
        return warning_of(folder, self.model, self.parts, **options)

    def of(self, names):
        """All that can be seen of these features and layers."""
        return [self._table(e) if e in self.tables else self._layer(e) for e in names]

    def _table(self, name):
        return contents(self.tables[name]), self.tables[name].counts(IDS)

    def _layer(self, name):
        weights = self.layers[name].parameters()
        return copy.deepcopy([(each.data, self.dense.state.get(each, {})) for each in weights])

    def rates(self):
        return [group["lr"] for group in self.optimizer.param_groups]


def warning_of(*arguments, strict=False, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sl.load_checkpoint(*arguments, strict=strict, **options)
    assert [each.filename for each in caught] in ([], [__file__])
    return str(caught[0].message).partition("; ")[2] if caught else ""


def saved(folder, *arguments, **options):
    job = Job(*arguments, **options).train()
    job.save(folder)
    return job


def without_names():
    return mock.patch.object(saving, "trained_names", lambda *_: {})


@pytest.mark.parametrize("dense", [torch.optim.Adam, torch.optim.Adagrad])
def test_what_stays_trains_on_as_if_nothing_had_changed(tmp_path, dense):
    old = saved(tmp_path, "abc", "xyz", dense=dense)
    new, untouched = (Job("dea", "wzv", seed=1, dense=dense) for _ in range(2))
    assert new.load(tmp_path, rename={"b": "e", "x": "v"}) == (
        "missing: sparse.tables.d, w.weight, w.bias; left over: sparse.tables.c, y.weight, y.bias"
    )
    assert_equal(new.of("dw"), untouched.of("dw"))
    assert_equal(new.train().of("aezv"), old.train().of("abzx"))


@pytest.mark.parametrize("strict", [True, False])
def test_names_can_be_swapped(tmp_path, strict):
    old, new = saved(tmp_path), Job(seed=1)
    assert not new.load(tmp_path, strict=strict, rename=dict(zip("abxy", "bayx", strict=True)))
    assert_equal(new.train().of("bayx"), old.train().of("abxy"))


def test_a_strict_load_follows_layers_into_a_new_order(tmp_path):
    old, new = saved(tmp_path), Job(layers="yx", seed=1)
    assert not new.load(tmp_path, strict=True)
    assert_equal(new.train().of("abxy"), old.train().of("abxy"))


def test_a_start_of_a_path_goes_before_an_inner_part(tmp_path):
    old = saved(tmp_path, "ab", "a")
    for rename, features, layers in [
        ({"a": "x"}, "ab", "x"),
        ({"tables.a": "tables.c"}, "cb", "a"),
    ]:
        new = Job(features, layers, seed=1)
        assert not new.load(tmp_path, rename=rename)
        assert_equal([new._table(features[0]), new._layer(layers)], [*old.of("a"), old._layer("a")])


def test_a_model_moves_into_a_submodule_and_out_again(tmp_path):
    old, inner, new = saved(tmp_path), Job(seed=1), Job(seed=2)
    outer = ModuleDict({"body": inner.model})
    assert not warning_of(tmp_path, outer, inner.parts, rename={"": "body"})
    sl.save_checkpoint(tmp_path, outer, inner.parts)
    assert not warning_of(tmp_path, torch.compile(new.model), new.parts, rename={"body": ""})
    assert_equal(new.train().of("abxy"), old.train().of("abxy"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"q": "c"}}, "rename has 'q'.* applies to none"),
        ({"rename": {"spars": "sparse"}}, "did you mean 'sparse'"),
        ({"rename": {"a": "q"}}, "sparse.tables.q.*which the model lacks"),
        ({"rename": {"a": "c", "b": "c"}}, "both 'sparse.tables.a' and 'sparse.tables.b'"),
        ({"rename": {"x": "y"}}, "both 'x.weight' and 'y.weight'"),
        ({"rename": {"a": "c"}, "strict": True}, "left over: sparse.tables.b.*strict=False"),
    ],
)
def test_a_wrong_rename_changes_nothing(tmp_path, options, message):
    saved(tmp_path)
    new = Job("c", seed=1).train(1)
    before = new.of("cxy"), new.rates()
    with pytest.raises(sl.CheckpointError, match=message):
        new.load(tmp_path, **options)
    with pytest.raises(sl.InvalidArgumentError, match="rename must be a dict"):
        new.load(tmp_path, rename=["a"])
    assert_equal((new.of("cxy"), new.rates()), before)


def test_a_late_failure_or_a_warning_made_an_error_changes_nothing(tmp_path):
    saved(tmp_path)
    new = Job("ac", "zx", seed=1).train(1)
    before = new.of("aczx"), new.rates()
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        sl.load_checkpoint(tmp_path, new.model, new.parts, strict=False)
    refusing = mock.patch.object(ExponentialLR, "load_state_dict", side_effect=ValueError("no"))
    with refusing, pytest.raises(sl.CheckpointError, match="model: no"):
        new.load(tmp_path)
    assert_equal((new.of("aczx"), new.rates()), before)


def test_other_shapes_and_what_is_renamed_to_none_stay_as_they_are(tmp_path):
    old = saved(tmp_path)
    new, untouched = (
        Job({"a": sl.Feature(3, count=True), "b": sl.Feature(2)}, layers, seed=1)
        for layers in [{"x": Linear(3, 2), "y": Linear(2, 2)}] * 2
    )
    before = untouched.of("axy")
    assert new.load(tmp_path, rename={"y": None}) == (
        "of another shape: sparse.tables.a (dim 2, now 3), x.weight ([2, 2], now [2, 3]); "
        "left over: the counts of sparse.tables.b; missing: y.weight, y.bias"
    )
    assert_equal(new.of("axy"), [before[0], [before[1][0], old.of("x")[0][1]], before[2]])
    assert_equal(contents(new.tables["b"]), contents(old.tables["b"]))
    new.train()


def test_buffers_lazy_layers_and_a_collections_order(tmp_path):
    old = torch.nn.Sequential(sl.EmbeddingCollection(["a", "b"], 2), torch.nn.BatchNorm1d(2))
    old.append(Linear(2, 2))
    sl.save_checkpoint(tmp_path, old)
    new = torch.nn.Sequential(sl.EmbeddingCollection(["b", "c"], 2), torch.nn.BatchNorm1d(3))
    new.extend([torch.nn.LazyLinear(2), torch.nn.LazyLinear(2)])
    message = warning_of(tmp_path, new, rename={"a": "c"})
    assert "1.running_mean ([2], now [3])" in message
    assert message.endswith("by position: 0.tables.b, 0.tables.c")
    assert_equal(new[2].weight, old[2].weight)


def sharing(**labels):
    return {name: sl.Feature(2, table=label, count=True) for name, label in labels.items()}


def test_a_shared_table_is_found_under_any_sharer(tmp_path):
    old = saved(tmp_path, sharing(a="t", b="t", c="c"))
    for features, names in [("bc", "bc"), ("abc", "abc"), (sharing(_="t", b="t", c="c"), "bc")]:
        new = Job(features, seed=1)
        assert not new.load(tmp_path)
        assert_equal(new.of(names), old.of(names))
    joined = Job(sharing(b="t", c="t"), seed=1)
    with pytest.raises(sl.CheckpointError, match="saved with different ones"):
        joined.load(tmp_path)
    assert joined.load(tmp_path, rename={"b": None}) == "left over: sparse.tables.a"
    assert_equal(joined.of("b"), old.of("c"))


def test_a_module_and_a_layer_that_were_used_twice_come_apart(tmp_path):
    table, layer = sl.Embedding(2), Linear(2, 2)
    table.table.put([1], torch.ones(1, 2))
    sl.save_checkpoint(tmp_path / "table", ModuleDict({"a": table, "b": table}))
    only = ModuleDict({"b": sl.Embedding(2)})
    assert not warning_of(tmp_path / "table", only)
    assert_equal(contents(only["b"].table), contents(table.table))

    saved(tmp_path / "layer", layers={"x": layer, "y": layer})
    new = Job(seed=1)
    assert not new.load(tmp_path / "layer")
    assert_equal(*new.train().of("xy"))
    assert new.dense.state[new.layers["x"].bias]["step"] == 4


def test_groups_keep_their_settings_unless_their_scheduler_starts_afresh(tmp_path):
    old = Job(groups=True)
    old.dense.param_groups[1]["lr"] = 0.4
    old.train().save(tmp_path)
    new = Job(layers="yzx", seed=1, groups=True)
    message = warning_of(tmp_path, new.model, new.optimizer)
    assert message.endswith("keeping their present settings: group 1 of Adam")
    assert new.rates() == [0.1, 0.1, 0.025, 0.025]

    new = Job(layers="yx", seed=1, groups=True)
    assert "ExponentialLR (its optimizer's groups are not the saved ones)" in new.load(tmp_path)
    assert (new.rates(), new.scheduler.last_epoch) == ([0.1] * 3, 0)
    assert_equal(new.of("abxy"), old.of("abxy"))


def test_a_scheduler_does_not_take_the_state_of_another_optimizers(tmp_path):
    old, new = Job(), Job()
    parts = [old.optimizer, *(ExponentialLR(each, 0.1) for each in old.optimizer.optimizers)]
    sl.save_checkpoint(tmp_path, old.model, parts)
    sparse = new.optimizer.optimizers[1]
    scheduler = ExponentialLR(sparse, 0.9)
    assert "afresh: ExponentialLR" in warning_of(tmp_path, new.model, [sparse, scheduler])
    assert scheduler.gamma == 0.9


def test_sparse_groups_follow_their_tables(tmp_path):
    def build(names, rates):
        model = ModuleDict({name: sl.Embedding(2) for name in names})
        groups = [{"params": model[e], "lr": lr} for e, lr in zip(names, rates, strict=True)]
        return model, sl.SparseAdagrad(groups)

    sl.save_checkpoint(tmp_path, *build("ab", [1, 2]))
    model, optimizer = build("cbd", [7, 8, 9])
    warning_of(tmp_path, model, optimizer, rename={"a": "d"})
    assert [group["lr"] for group in optimizer.param_groups] == [7, 2, 1]


def test_state_that_cannot_follow_names_starts_afresh(tmp_path):
    def build(names):
        model = ModuleDict({name: Linear(2, 2) for name in names})
        outside = torch.optim.SGD([torch.ones(1, requires_grad=True)])
        average, scaler = torch.optim.swa_utils.AveragedModel(model), torch.amp.GradScaler("cpu")
        return model, [torch.optim.LBFGS(model.parameters()), average, outside, scaler]

    model, parts = build("xy")
    parts[-1] = torch.amp.GradScaler("cpu", init_scale=4.0)
    sl.save_checkpoint(tmp_path, model, parts)
    model, parts = build("yz")
    message = warning_of(tmp_path, model, [*parts, torch.optim.Adam(model.parameters())])
    for text in ("LBFGS (its state", "AveragedModel (its", "Adam (not saved)", "outside the model"):
        assert text in message
    assert parts[-1].get_scale() == 4


def test_named_parameters_get_their_new_names(tmp_path):
    old, new = ModuleDict({"x": Linear(2, 2)}), ModuleDict({"y": Linear(2, 2)})
    sl.save_checkpoint(tmp_path, old, torch.optim.Adam(old.named_parameters()))
    optimizer = torch.optim.Adam(new.named_parameters())
    sl.load_checkpoint(tmp_path, new, optimizer, rename={"x": "y"})
    assert optimizer.param_groups[0]["param_names"] == ["y.weight", "y.bias"]


def test_without_names_state_goes_by_position_only_in_the_same_layers(tmp_path):
    with without_names():
        old = saved(tmp_path)
    for layers in ("yx", "zy"):
        new = Job(layers=layers, seed=1)
        assert "Adam (the checkpoint does not name its parameters" in new.load(tmp_path)
        assert not new.dense.state
    with pytest.raises(sl.CheckpointError, match="does not name its parameters"):
        Job().load(tmp_path, strict=True, rename={"x": "y", "y": "x"})
    new = Job("bc", "xz", seed=1)
    assert "Adam" not in new.load(tmp_path, rename={"y": "z"})
    assert_equal(new.train().of("bxz"), old.train().of("bxy"))


def test_the_first_releases_checkpoint_starts_a_model_with_another_layer():
    folder = Path(__file__).parents[1] / "formats" / "checkpoint_version_1"
    old, new = StoredJob(seed=1), StoredJob(seed=2)
    sl.load_checkpoint(folder, old.model, old.parts)
    new.model.added = Linear(1, 1)
    assert "does not name its parameters" in warning_of(folder, new.model, new.parts)
    for name, table in old.tables.items():
        assert_equal(contents(new.tables[name]), contents(table))


@on_stores("embedded", "shards")
def test_incremental_saves_go_on_after_a_partial_load(store, tmp_path):
    def build(names, seed):
        tables = {e: store.create_table(f"{e}{seed}", 2, count=True, max_rows=300) for e in names}
        return Job({name: sl.Feature(2, table=each) for name, each in tables.items()}, seed=seed)

    old = build("abcd", 0)
    for table in old.tables.values():
        table.put(torch.arange(100, 500), torch.randn(400, 2))
    for _ in range(2):
        old.train().save(tmp_path, incremental=True)
    new = build("abce", 1)
    new.load(tmp_path, rename={"b": "c", "c": "b"})
    assert_equal(new.of("acb"), old.of("abc"))
    version = new.train().save(tmp_path, incremental=True)
    whole = [each.is_full for each in read_manifest(version)[0].tables.values()]
    assert base_of(version) and whole == [False, True, True, True]
    again = build("abce", 2)
    assert not again.load(tmp_path, strict=True)
    assert_equal(again.train().of("abcexy"), new.train().of("abcexy"))

    # Into the tables that made the newest version, which are then no longer those of it.
    new.save(tmp_path)
    new.load(tmp_path, rename={"a": "b", "b": "a"})
    new.save(tmp_path, incremental=True)
    again.load(tmp_path)
    assert_equal(again.of("abce"), new.of("abce"))


def test_a_table_outside_the_model_is_renamed_and_bounded(tmp_path):
    store = sl.Store()
    old, new = store.create_table("old", 2), store.create_table("new", 2, max_rows=5, count=True)
    old.put(IDS, IDS[:, None].expand(12, 2).float())
    sl.save_checkpoint(tmp_path, ModuleDict(), tables=[old])
    message = warning_of(tmp_path, ModuleDict(), tables=[new], rename={"@old": "@new"})
    assert message == "missing: the counts of @new"
    ids, rows = new.items()
    assert 0 < len(ids) <= 5
    assert_equal((rows, new.counts(ids)), (old.lookup(ids), torch.zeros_like(ids)))


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as ranks:
        yield ranks


@on_every_rank
def test_a_job_starts_warm(tmp_path):
    old, new = saved(tmp_path, "abc", "xy"), Job("dea", "zx", seed=1)
    with pytest.raises(sl.CollectiveMismatchError, match="the tables to load"):
        new.load(tmp_path, rename={"b": "de"[sl.get_rank()]})
    assert "missing: sparse.tables.d" in new.load(tmp_path, rename={"b": "e"})
    new.train().save(tmp_path, incremental=True)
    assert_equal(new.of("aex"), old.train().of("abx"))
    if sl.get_rank() == 1:
        table = sl.read_table(tmp_path, "sparse.tables.e")
        assert_equal([(contents(table), table.counts(IDS))], old.of("b"))
    sl.group_barrier()


def test_a_shared_table_is_left_out_under_all_of_its_names_or_none(tmp_path):
    old, new = (sl.EmbeddingDict(sharing(a="t", b="t")) for _ in range(2))
    old.tables["a"].put([1], torch.ones(1, 2))
    sl.save_checkpoint(tmp_path, old)
    with pytest.raises(sl.CheckpointError, match="its table is also 'tables.b'"):
        sl.load_checkpoint(tmp_path, new, strict=False, rename={"a": None})
    with pytest.warns(Warning, match="missing: tables.a"):
        sl.load_checkpoint(tmp_path, new, strict=False, rename={"a": None, "b": None})
    assert len(new.tables["a"]) == 0


def two_layers(tie=None):
    model = ModuleDict({name: Linear(2, 2, bias=False) for name in "xy"})
    if tie is not None:
        model["y"].weight = tie(model["x"].weight)
    return model


TIES = [lambda w: w, torch.nn.Parameter, lambda w: torch.nn.Parameter(w.detach().T)]


@pytest.mark.parametrize("tie", TIES, ids=["same", "alias", "transposed"])
@pytest.mark.parametrize("strict", [True, False])
def test_weights_that_are_now_tied_must_have_one_saved_value(tmp_path, tie, strict):
    old, new = two_layers(), two_layers(tie)
    before = copy.deepcopy(new.state_dict())
    sl.save_checkpoint(tmp_path, old)
    for rename in (None, {"x": "y", "y": "x"}):
        with pytest.raises(sl.CheckpointError, match="tied in the model.*to None"):
            sl.load_checkpoint(tmp_path, new, strict=strict, rename=rename)
        assert_equal(new.state_dict(), before)
    for kept, dropped in ("xy", "yx"):
        sl.load_checkpoint(tmp_path, new, strict=strict, rename={dropped: None})
        assert_equal(new[kept].weight, old[kept].weight)

    old = two_layers(tie)
    old["x"].weight.data[0, 1] = torch.nan
    sl.save_checkpoint(tmp_path, old)
    sl.load_checkpoint(tmp_path, new, strict=strict)
    assert_equal(new["y"].weight.nan_to_num(7), old["y"].weight.nan_to_num(7))


def test_a_buffer_that_is_now_shared_must_have_one_saved_value(tmp_path):
    old = ModuleDict({name: torch.nn.BatchNorm1d(2) for name in "xy"})
    layer = torch.nn.BatchNorm1d(2)
    sl.save_checkpoint(tmp_path, old)
    sl.load_checkpoint(tmp_path, ModuleDict({"x": layer, "y": layer}))
    old["x"].num_batches_tracked += 1
    sl.save_checkpoint(tmp_path, old)
    with pytest.raises(sl.CheckpointError, match="y.num_batches_tracked'. are tied"):
        sl.load_checkpoint(tmp_path, ModuleDict({"x": layer, "y": layer}))


@pytest.mark.parametrize("strict", [True, False])
def test_tables_that_are_now_shared_are_refused_though_all_keys_fit(tmp_path, strict):
    outside = sl.Store().create_table("users", 2)
    old = sl.EmbeddingDict(sharing(a="t", b="u", c="t"))
    old.tables["b"].put([1], torch.ones(1, 2))
    sl.save_checkpoint(tmp_path, old, tables=[outside])
    new = sl.EmbeddingDict(sharing(a="t", b="u", c="u"))
    with pytest.raises(sl.CheckpointError, match="'tables.b', 'tables.c'. share a table"):
        sl.load_checkpoint(tmp_path, new, strict=strict)
    assert len(new.tables["b"]) == 0
    with pytest.raises(sl.CheckpointError, match="'tables.c', '@users'. share a table"):
        sl.load_checkpoint(tmp_path, old, tables={"users": old.tables["a"]}, strict=strict)


def test_a_features_name_is_renamed_whole_even_if_it_has_dots(tmp_path):
    old = saved(tmp_path, {name: sl.Feature(2) for name in ("user", "age", "user.age")})
    for rename in (
        {"user": "buyer"},
        {"age": "years"},
        {"user.age": "user.years"},
        {"sparse.tables.user": "sparse.tables.buyer"},
    ):
        names = {k.split("tables.")[-1]: v.split("tables.")[-1] for k, v in rename.items()}
        new = Job({names.get(name, name): sl.Feature(2) for name in old.tables}, seed=1)
        assert not new.load(tmp_path, rename=rename)
        for name, table in old.tables.items():
            assert_equal(contents(new.tables[names.get(name, name)]), contents(table))


def test_what_is_left_over_is_listed_with_its_new_name_too(tmp_path):
    sl.save_checkpoint(
        tmp_path, ModuleDict({"old": sl.EmbeddingDict(sharing(a="a", b="t", c="t"))})
    )
    new = ModuleDict({"new": sl.EmbeddingDict(sharing(a="a"))})
    found = warning_of(tmp_path, new, rename={"old": "new", "b": None})
    assert found == "left over: old.tables.c (renamed to new.tables.c)"
