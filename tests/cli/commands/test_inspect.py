import json
import shutil

import pytest
import torch
from graph_files import rewrite, sample_graph, sample_table
from served_models import Scorer, flip_byte

import sparseloom as sl


@pytest.fixture
def path(tmp_path):
    """A file whose table, job and first op do not exist here."""
    path = tmp_path / "graph.msgpack"
    sample_graph(sample_table(sl.Store())).save(path)

    def estrange(description):
        description.update(world_size=4, rank=3)
        description["ops"][0]["op"] = "elsewhere.Fetch"
        description["ops"][0]["fields"]["bound"] = float("inf")
        description["nodes"][0]["source"] = 'a"b\\\x1b.py:1'

    rewrite(path, estrange)
    return path


def test_it_prints_a_file_or_a_folder(run, path):
    code, out, _ = run("inspect", path)
    assert code == 0
    assert "rank 3 of a job of 4" in out and "users (dim 2)" in out
    assert "%4: float32[batch, 2] = Fetch[table='users', bound=inf](%0)" in out
    assert "\x1b" not in out
    assert run("inspect", path.parent).out == out


def test_json(run, path):
    shown = json.loads(run("inspect", path, "--json").out)
    assert (shown["version"], shown["tables"], len(shown["nodes"])) == (1, {"users": 2}, 5)
    assert shown["nodes"][0]["fields"] == {"table": {"table": "users"}, "bound": "inf"}


def test_it_draws_dot_without_graphviz(run, path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert run("inspect", path, "--draw", path.with_name("g.gv")).code == 0
    assert r'tooltip="a\"b\\\\x1b.py:1"' in path.with_name("g.gv").read_text()
    for name, message in [("g.svg", "install Graphviz"), ("g.txt", "name a .svg")]:
        code, _, err = run("inspect", path, "--draw", path.with_name(name))
        assert code == 1 and message in err and not path.with_name(name).exists()


@pytest.mark.skipif(shutil.which("dot") is None, reason="needs Graphviz")
@pytest.mark.parametrize(("name", "mark"), [("g.svg", b"0: Fetch</text>"), ("g.png", b"\x89PNG")])
def test_it_draws_pictures(run, path, name, mark):
    assert run("inspect", path, "--draw", path.with_name(name)).code == 0
    assert mark in path.with_name(name).read_bytes()


def test_other_files_and_folders_are_errors(run, tmp_path):
    (tmp_path / "notes").write_text("hello")
    for target, message in [(tmp_path, "holds no graph"), (tmp_path / "notes", "not a graph file")]:
        code, out, err = run("inspect", target)
        assert (code, out) == (1, "") and message in err


def test_it_describes_a_chain_and_verifies_it_on_request(run, tmp_path):
    model = Scorer(rows=3000)
    model.publish(tmp_path)
    model.features.tables["item"].erase([1, 2])
    model.features.tables["user"].update([1], torch.ones(1, 8))
    model.publish(tmp_path)
    shown = json.loads(run("inspect", tmp_path, "--json").out)
    chain = [(each["version"], each["rows"], each["erased"]) for each in shown["export"]["chain"]]
    assert (chain, shown["tables"]) == ([(1, 6000, 0), (2, 1, 2)], {"user": 8, "item": 8})
    out = run("inspect", tmp_path, "--verify").out
    assert all(each in out for each in ("PooledLookup", "version 2", "6,000", "changes"))
    flip_byte(path := next(tmp_path.glob("table-1*")), 9000)
    code, _, err = run("inspect", tmp_path, "--verify")
    assert code == 1 and path.name in err.replace("\n", "")


def test_a_chain_without_its_manifest_is_said_to_lack_that(run, tmp_path):
    Scorer().publish(tmp_path)
    (tmp_path / "manifest.json").unlink()
    code, _, err = run("inspect", tmp_path)
    assert code == 1 and "manifest.json" in err.replace("\n", "")
