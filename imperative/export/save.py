"""`export`: a model's forward pass, weights and rows, as a folder that runs without its source."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ...core.checks import check_choice
from ...core.errors import GraphFileError, InvalidArgumentError, TraceError
from ...core.torch_private import pytree
from ...graph.file.allowed import check_allowed
from ...graph.graph import Graph
from ...graph.ir import Program
from ...ops.aten.op import Aten
from ...ops.support.effects import ANY_COMMIT, RANKS
from ..nn.inputs import is_keyed
from ..nn.table_module import tables_in
from ..table import Table, table_for
from ..tracing.arguments import Call
from ..tracing.context import refuse_in_trace
from ..tracing.trace import load_capture
from .batch_sizes import check_tiny_sizes, for_any_batch, isolated
from .example import ExampleCall
from .folder import (
    GRAPH_FILE,
    Manifest,
    TableEntry,
    check_replaceable,
    folder_at,
    publishing,
    table_file,
)
from .key_order import layout_with_order
from .nesting import Layout, layout_of, take_apart
from .tables import ROW_DTYPES, write_tables

_REFUSED_WRITES = {
    RANKS: "communicates with other ranks",
    **dict.fromkeys(("table", "gradient", ANY_COMMIT), "writes to a table"),
}


def export(
    model: torch.nn.Module,
    example_args: Any,
    path: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype | None = None,
) -> None:
    """Write a folder from which `load_model` runs `model` in evaluation mode, at any batch size.

    In a job, one rank calls this alone.

    Args:
        model: The module. Its forward pass, dense weights and rows are written.
        example_args: A tuple of the arguments of one call. Anything else is the only argument.
        path: A new or empty folder, or an earlier export, which is replaced atomically.
        dtype: How to store rows: float32, float16, bfloat16 or int8. By default, each table's own.

    Raises:
        TraceError: The forward pass depends on the batch size or on tensors' values, writes to a
            table, or communicates.
        InvalidArgumentError: An argument is unsuitable, or `path` holds other files.
        CheckpointError: The folder cannot be written, or the tables change too fast to copy.

    Example:
        >>> model = torch.nn.Sequential(sl.EmbeddingBag(4), torch.nn.Linear(4, 1))
        >>> sl.export(model, torch.tensor([[1, 2], [3, 4]]), "ranker")
        >>> sl.load_model("ranker")(torch.tensor([[5, 6]])).shape
        torch.Size([1, 1])
    """
    refuse_in_trace("exporting a model")
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"export needs a torch.nn.Module, got {model!r:.100}")
    if dtype is not None:
        dtype = check_choice("dtype", str(dtype).removeprefix("torch."), ROW_DTYPES)
    folder = folder_at(path)
    check_replaceable(folder)
    arguments = example_args if isinstance(example_args, tuple) else (example_args,)
    layout = layout_of(arguments, "arguments")
    with _evaluating(model), torch.inference_mode(False), torch.no_grad():
        graph, layout, result_layout = _capture_forward(model, arguments, layout)
    tables = {key: table_for(reference.handle) for key, reference in graph.table_names().items()}
    entries = [
        TableEntry(name, key, tables[key].name, table_file(number))
        for number, (key, name) in enumerate(_names(model, tables).items())
    ]
    with publishing(folder, Manifest(layout, result_layout, entries)) as draft:
        graph.save(draft / GRAPH_FILE)
        write_tables(list(tables.values()), draft, dtype)


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        # A module's own `train` may do more than set the flag. Parents come before their children.
        for module, training in modes:
            if module.training != training:
                module.train(training)


def _capture_forward(
    model: torch.nn.Module, arguments: tuple[Any, ...], layout: Layout
) -> tuple[Graph, Layout, Layout]:
    capture = load_capture()
    found = dict(take_apart(layout, arguments, "arguments"))
    tensors = [tensor.detach() for tensor in found.values()]
    call = ExampleCall(model, arguments)
    if not all(map(_is_whole, call.leaves)):
        raise InvalidArgumentError(
            "the example holds a container of a class of its own; use tuples, lists and dicts"
        )
    captured = capture(call, tensors, [model], force=True, for_export=True)
    _refuse_outside_effects(captured.program)
    result_layout = _layout_of_result(captured.result, captured.result_layout)
    program = for_any_batch(captured.program, list(found), captured.condition_places)
    program = _without_folders(program)
    graph = Graph._from_program(program).optimized()
    try:
        if captured.fallback is not None:
            _check_stateless(graph, call, tensors, captured.fallback.reason)
        graph = check_tiny_sizes(graph, call, dict(zip(found, tensors, strict=True)))
        layout = layout_with_order(graph, model, arguments)
    finally:
        captured.undo()  # what those calls of the model have changed
    return graph, layout, result_layout


def _is_whole(leaf: object) -> bool:
    """False for a container that torch does not take apart, if tensors are hidden in it."""
    is_container = isinstance(leaf, (tuple, list, dict))
    return not is_container or not any(take_apart(layout_of(leaf, ""), leaf, ""))


def _layout_of_result(leaves: list[Any], nesting: pytree.TreeSpec) -> Layout:
    filled = [torch.empty(0, dtype=torch.int64) if e is torch.Tensor else e for e in leaves]
    result = pytree.tree_unflatten(filled, nesting)
    for leaf in pytree.tree_leaves(result, is_leaf=_is_torchrecs):
        if _is_torchrecs(leaf):
            raise InvalidArgumentError(
                f"the model's result holds a {type(leaf).__name__}, which an export cannot give; "
                "return its tensors, alone or in tuples, lists and dicts"
            )
    return layout_of(result, "the model's result")


def _is_torchrecs(value: object) -> bool:
    return is_keyed(value) or type(value).__module__.startswith("torchrec.")


def _check_stateless(graph: Graph, call: Call, tensors: list[torch.Tensor], reason: str) -> None:
    """A model may count or time its calls, but an export cannot follow that in its results."""
    first, second = (pytree.tree_leaves(isolated(graph, call, tensors)) for _ in range(2))
    try:
        first, second = ([e for e in each if torch.is_tensor(e)] for each in (first, second))
        torch.testing.assert_close(first, second, equal_nan=True)
    except AssertionError as error:
        raise TraceError(
            f"the model {reason}, and so gives another result on each call, which an export "
            "cannot; do that only while self.training, or keep the state in a buffer"
        ) from error
    warnings.warn(
        f"the model {reason}. The export does not: it always computes what this call did",
        stacklevel=4,
    )


def _refuse_outside_effects(program: Program) -> None:
    for node in program.nodes:
        if isinstance(node.op, Aten):
            try:
                check_allowed(node.op)
            except GraphFileError as error:
                raise GraphFileError(f"at {node.source}: {error}") from error
        written = {resource.partition(":")[0] for resource in node.effects.writes}
        for resource, action in _REFUSED_WRITES.items():
            if resource in written:
                raise TraceError(
                    f"the model {action} at {node.source} ({type(node.op).__name__}), which an "
                    "export cannot; do that only while self.training"
                )
    if program.uses_rank:
        raise TraceError(
            "the model asks for its rank, which an export lacks; do that only while self.training"
        )


def _without_folders(program: Program) -> Program:
    """Keep only file names in the nodes, so that an export does not reveal local paths."""
    nodes = [dataclasses.replace(n, source=os.path.basename(n.source)) for n in program.nodes]
    return dataclasses.replace(program, nodes=tuple(nodes))


def _names(model: torch.nn.Module, tables: Mapping[str, Table]) -> dict[str, str]:
    """Each table's module path, or its own name if no module holds it."""
    uses = tables_in(model)
    names: dict[str, str] = {}
    for key, table in tables.items():
        name = uses[table].path if table in uses else table.name
        while name in names.values():
            name += "_"
        names[key] = name
    return names
