"""Reading one table without its model."""

from pathlib import Path

import pytest
import torch
from checkpointed import base_of, churn, contents, save
from helpers import assert_equal
from table_servers import on_stores

import sparseloom as sl

FORMATS = Path(__file__).parents[1] / "formats"


@on_stores("embedded", "shards")
def test_a_table_of_a_chain_is_the_saved_one_and_trains_on(store, tmp_path):
    other = store.create_table("other", 2)
    table = store.create_table("t", 3, optimizer="adam", dtype="float16", max_rows=900, count=True)
    table.put(torch.arange(600), torch.randn(600, 3))
    first, before = save(tmp_path, other, table), contents(table)
    churn(table, 0)
    assert base_of(save(tmp_path, other, table, incremental=True))
    random_state = torch.get_rng_state()
    assert_equal(contents(sl.read_table(first, "@1")), before)
    read = sl.read_table(tmp_path, "@1")
    assert_equal(torch.get_rng_state(), random_state)
    for each in (table, read):
        churn(each, 1)
    ids = table.items()[0]
    assert_equal((contents(read), read.counts(ids)), (contents(table), table.counts(ids)))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        shared = {"item": sl.Feature(3, count=True), "seen": sl.Feature(3, table="item")}
        self.sparse = sl.EmbeddingDict({"user": sl.Feature(2), **shared})

    def forward(self, ids):
        return torch.cat([*self.sparse(dict.fromkeys(self.sparse.features, ids)).values()], 1)


@pytest.mark.parametrize("kind", ["checkpoint", "export"])
def test_a_models_table_is_found_by_its_path(tmp_path, kind):
    model, ids = Model(), torch.tensor([1, 1, -5])
    optimizer = sl.SparseAdagrad(model)
    model(ids).sum().backward()
    optimizer.step()
    if kind == "export":
        sl.export(model, (ids,), tmp_path)
    else:
        sl.save_checkpoint(tmp_path, model)
        assert len(sl.read_table(tmp_path, "sparse.tables.seen")) == 2
    read, asked = sl.read_table(tmp_path, "sparse.tables.item"), [1, -5, 9]
    assert_equal(read.lookup(asked), model.sparse.tables["item"].lookup(asked))
    assert read.counts(asked).tolist() == [4, 2, 0]
    with pytest.raises(sl.CheckpointError, match=r"no table 'user'.*keys.*'sparse.tables.user'"):
        sl.read_table(tmp_path, "user")


def test_only_the_tables_own_files_are_read(tmp_path):
    tables = [sl.Store().create_table("t", 64) for _ in range(2)]
    for table in tables:
        table.put(torch.arange(20_000), torch.randn(20_000, 64))
    last = max(save(tmp_path, *tables).glob("rows-*"))
    last.write_bytes(last.read_bytes()[::-1])
    assert_equal(sl.read_table(tmp_path, "@0").items(), tables[0].items())
    with pytest.raises(sl.CheckpointError, match="does not match its checksum"):
        sl.read_table(tmp_path, "@1")


def test_the_first_releases_export():
    for key, table in sl.load_model(FORMATS / "export_version_1").tables.items():
        assert_equal(sl.read_table(FORMATS / "export_version_1", key).items(), table.items())


def test_bad_arguments(tmp_path):
    with pytest.raises(sl.CheckpointError, match="there is no checkpoint"):
        sl.read_table(tmp_path / "absent", "table")
    with pytest.raises(sl.InvalidArgumentError, match="key must be"):
        sl.read_table(tmp_path, 0)
