"""torch's private names stay in one package, and their loss breaks only what needs them."""

import ast
import importlib
import inspect
import socket
import textwrap
from pathlib import Path

import pytest
import torch

import sparseloom as sl
from sparseloom.core import torch_private

ROOT = Path(sl.__file__).parent
PARTS = ("cli", "imperative", "graph", "ops", "store", "comm", "core")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(*objects):
    return {name for each in objects for name in dir(each) if is_private(name)}


_weight = torch.ones(1, requires_grad=True)
_optimizer = torch.optim.SGD([_weight])
EXAMPLES = (
    *(_weight, _weight.untyped_storage(), torch.Generator(), torch.nn.Module(), _optimizer),
    torch.ops.aten.add.Tensor,
)
# torch sets or reads these on an object without defining them on its class.
UNDECLARED = {"_metadata", "_orig_mod", "_opt_called", "_step_supports_amp_scaling", "_forward_cls"}
OURS_TOO = {"_handle"}
# torch's documentation tells subclasses to override these.
DOCUMENTED = {"_save_to_state_dict", "_load_from_state_dict"}
KNOWN_ATTRIBUTES = (private_names(*EXAMPLES) | UNDECLARED | {"_expr"}) - OURS_TOO - DOCUMENTED


def private_uses(source, classes):
    """The line and text of each use. `classes` has the source's own classes, by name."""
    tree = ast.parse(source)
    from_torch = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                path = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if (parts := path.split("."))[0] == "torch":
                    from_torch.add(alias.asname or alias.name.partition(".")[0])
                    if any(map(is_private, parts)) or "experimental" in parts:
                        yield node.lineno, path
    for node in ast.walk(tree):
        owner, name = attribute_in(node)
        is_torchs = root_of(owner) in from_torch or name in KNOWN_ATTRIBUTES
        if is_private(name) and is_torchs and getattr(owner, "id", None) != "self":
            yield node.lineno, ast.unparse(node)
        if isinstance(node, ast.ClassDef) and node.name in classes:
            yield from inherited_uses(node, inherited_names(classes[node.name]))


def attribute_in(node):
    match node:
        case ast.Attribute(owner, name):
            return owner, name
        case ast.Call(
            ast.Name("getattr" | "setattr" | "hasattr" | "delattr"),
            [owner, ast.Constant(str(name)), *_],
        ):
            return owner, name
    return None, ""


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def inherited_names(kind):
    bases = [each for each in kind.__mro__ if each.__module__.partition(".")[0] == "torch"]
    examples = [each for each in EXAMPLES if isinstance(each, tuple(bases))]
    return (private_names(*bases, *examples) | UNDECLARED) - DOCUMENTED if bases else set()


def inherited_uses(class_node, names):
    for node in ast.walk(class_node):
        match node:
            case ast.FunctionDef(name) | ast.Name(name, ast.Store()) if name in names:
                yield node.lineno, f"{class_node.name}.{name}"
            case ast.Attribute(ast.Name("self"), name) if name in names:
                yield node.lineno, f"self.{name}"


def test_no_other_source_uses_a_private_name():
    found = []
    for path in [path for part in PARTS for path in sorted((ROOT / part).rglob("*.py"))]:
        relative = path.relative_to(ROOT)
        if relative.parent != Path("core/torch_private"):
            name = ".".join(relative.with_suffix("").parts).removesuffix(".__init__")
            module = importlib.import_module(f"sparseloom.{name}")
            classes = {key: each for key, each in vars(module).items() if inspect.isclass(each)}
            uses = sorted(set(private_uses(path.read_text(), classes)))
            found += [f"{relative}:{line}: {text}" for line, text in uses]
    assert not found, "move these into core/torch_private:\n" + "\n".join(found)


@pytest.mark.parametrize(
    ("source", "is_found"),
    [
        ("import torch._dynamo", True),
        ("from torch.utils import _pytree as pytree", True),
        ("from torch.fx.experimental import proxy_tensor", True),
        ("import torch.distributed as dist; dist.distributed_c10d._world", True),
        ("import torch; getattr(torch, '_VF')", True),
        ("weight._version", True),
        ("self.operator._schema", True),
        ("class Own:\n def _apply(self): ...", True),
        ("class Own:\n def f(self): return self._modules", True),
        ("class Other:\n def f(self): return self._modules", False),
        ("import torch; torch.__version__, table._handle", False),
    ],
)
def test_the_search_finds_each_kind_of_use(source, is_found):
    assert bool(list(private_uses(source, {"Own": torch.nn.Linear}))) == is_found


def test_a_missing_name_raises_only_when_it_is_used():
    assert torch_private.optional("torch._gone:name", "fallback") == "fallback"
    missing = torch_private.required("torch:_gone", "juggling")
    assert not isinstance(1, missing)
    for use in (missing, torch_private.getter("torch:Tensor._gone", "juggling")):
        with pytest.raises(sl.SparseloomError, match="juggling does not work .* no torch.*_gone"):
            use(torch.ones(1))


def without(pattern, program):
    """torch itself needs its names, so they are hidden from our lookups and not deleted."""
    return f"""
import pkgutil, re, pytest, torch
resolve = pkgutil.resolve_name
pkgutil.resolve_name = lambda path: resolve("torch:gone" if re.search({pattern!r}, path) else path)
import sparseloom as sl
{textwrap.dedent(program)}
print("done")
"""


@pytest.mark.real_start
def test_training_needs_no_private_name(run_python):
    program = """
        embedding = sl.EmbeddingBag(1, init="zeros")
        optimizer, ids = sl.SparseSGD(embedding, lr=1), torch.tensor([[5, 5]])
        with pytest.warns(UserWarning, match="record the gradients of tables too"):
            for _ in range(2):
                embedding(ids).sum().backward()
                optimizer.step()
        assert embedding.table.lookup([5]).item() < 0
        for feature in (
            lambda: sl.trace(embedding)(ids),
            lambda: sl.export(embedding, ids, "model"),
            lambda: torch.ops.sparseloom.table_lookup("users", ids[0]),
        ):
            with pytest.raises(sl.SparseloomError, match="not work with this version of torch"):
                feature()
    """
    assert run_python(without(r"^torch.*[.:]_", program)) == "done"


@pytest.mark.real_start
def test_public_calls_replace_the_names_that_only_buy_speed(run_python):
    program = """
        class Double(sl.OpDef):
            pass

        trait = sl.op_trait(Double).apply_on_physical_tensor(lambda op, x: (x * 2,))
        trait.infer_output_attrs(lambda op, x: (x,)).torch_op("double", "x").fallback()
        x = torch.ones(2, 2)
        for function in (torch.ops.sparseloom.double, lambda x: sl.apply(Double(), x)[0] + 0):
            assert torch.equal(torch.compile(function, backend="aot_eager")(x), x * 2)

        model = torch.nn.Sequential(sl.EmbeddingBag(2), torch.nn.Linear(2, 2))
        traced, ids = sl.trace(model), torch.tensor([[1, 2], [3, 4]])
        for enabled in (False, True):
            with torch.autocast("cpu", enabled=enabled):
                torch.testing.assert_close(traced(ids), model(ids), rtol=0, atol=0)
        assert traced.trace_count == 2

        # Without the registry of effects, a compiler could drop or reorder a table's ops.
        with pytest.raises(Exception, match="cannot keep such calls in order"):
            torch.export.export(model, (ids,))
    """
    pattern = r"eval_frame|simple_registry|functorch|[aA]utocast|\._op$|\._base$|parse_schema"
    assert run_python(without(pattern, program)) == "done"


@pytest.mark.real_start
def test_tracing_says_which_name_it_lacks(run_python):
    program = """
        import sys, pytest, torch, sparseloom as sl
        sys.modules["torch._dispatch.python"] = None
        with pytest.raises(sl.SparseloomError, match="tracing does not work.*_dispatch.python"):
            sl.trace(torch.neg)(torch.ones(2))
        print("done")
    """
    assert run_python(program) == "done"


def test_launchers_meet_without_the_flag_that_silences_native_warnings(monkeypatch):
    from sparseloom.comm.launch.meeting import Meeting
    from sparseloom.comm.launch.rendezvous import Hosts

    monkeypatch.delenv("TORCH_CPP_LOG_LEVEL", raising=False)
    monkeypatch.setattr("sparseloom.core.torch_private.elastic_agent._NATIVE_LOG_LEVEL", "gone")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    met = []
    with Meeting(Hosts(master_port=port)) as meeting:
        meeting.hold(lambda: met.append(meeting.call(meeting.next_rendezvous)))
    assert [(each.rank, each.world_size) for each in met] == [(0, 1)]
