"""`export`: a model's forward pass, weights and rows, as a folder that runs without its source."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...core.checks import check_choice
from ...core.errors import InvalidArgumentError, SparseloomError
from ...store.kernels.layers import STORED_DTYPES
from ..nn.table_module import tables_in
from ..table import Table, table_for
from ..tracing.context import refuse_in_trace
from .files.folder import folder_at
from .files.manifest import Manifest, TableEntry
from .files.publishing import check_replaceable
from .files.writing import write_version
from .forward import capture_forward


def export(
    model: torch.nn.Module,
    example_args: Any,
    path: str | os.PathLike[str],
    *,
    dtype: str | torch.dtype | None = None,
    incremental: bool = False,
    format: str = "sparseloom",
) -> None:
    """Write a folder from which `load_model` runs `model` in evaluation mode, at any batch size.

    In a job, one rank calls this alone, between two steps.

    Args:
        model: The module. Its forward pass, dense weights and rows are written.
        example_args: A tuple of the arguments of one call. Anything else is the only argument.
        path: A new or empty folder, or an earlier export, which is replaced atomically. It may be
            a URL such as `s3://bucket/ranker`.
        dtype: How to store rows: float32, float16, bfloat16 or int8. By default, each table's own.
        incremental: Add only the rows that have changed since this process last exported there.
            It writes all of them if that is not known, or if the chain of deltas has grown long.
        format: "onnx" writes `model.onnx` and its data, for onnxruntime in place of `load_model`.

    Raises:
        TraceError: The forward pass depends on the batch size or on tensors' values, writes to a
            table, or communicates. Or it cannot be converted to ONNX.
        MissingRuleError: An op has no rule for ONNX.
        InvalidArgumentError: An argument is unsuitable, or `path` holds other files.
        CheckpointError: The folder cannot be written, or the tables cannot be read at one step.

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
        dtype = check_choice("dtype", str(dtype).removeprefix("torch."), STORED_DTYPES)
    is_onnx = check_choice("format", format, ("sparseloom", "onnx")) == "onnx"
    if is_onnx and incremental:
        raise InvalidArgumentError(
            "an ONNX model cannot take deltas; leave out incremental=True or format='onnx'"
        )
    write_onnx = _load_onnx_writer() if is_onnx else None
    folder = folder_at(path)
    check_replaceable(folder)
    arguments = example_args if isinstance(example_args, tuple) else (example_args,)
    forward = capture_forward(model, arguments, keep=bool(incremental))
    tables = {key: table_for(each.handle) for key, each in forward.graph.table_names().items()}
    if write_onnx:
        write_onnx(folder, model, forward, tables, dtype)
        return
    entries = [
        TableEntry(name, key, tables[key].name) for key, name in _names(model, tables).items()
    ]
    manifest = Manifest(forward.arguments, forward.result, entries)
    backends = {key: table._handle.settled() for key, table in tables.items()}
    write_version(folder, manifest, forward.graph, backends, dtype, bool(incremental))


def _load_onnx_writer() -> Callable[..., None]:
    try:
        from .onnx.save import write_onnx
    except ImportError as error:
        raise SparseloomError(
            f"format='onnx' needs onnx, onnxscript and onnxruntime ({error}); install them with "
            'pip install ".[onnx]"'
        ) from error
    return write_onnx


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
