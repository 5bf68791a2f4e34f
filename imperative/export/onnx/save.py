"""Writes an export as `model.onnx` and its data."""

from collections.abc import Mapping
from pathlib import Path

import torch

from ....core.errors import InvalidArgumentError
from ....core.urls import Url
from ....graph.graph import Graph
from ...table import Table
from ..files.manifest import GRAPH_FILE, Manifest
from ..files.publishing import exporting_to
from ..files.writing import copied_rows, new_base
from ..forward import Forward
from . import rules  # noqa: F401
from .builder import Builder
from .checking import check_file
from .interface import ports_of, require_open_sizes, with_interface
from .lowering import lower, require_rules
from .rows import Rows


def write_onnx(
    folder: Path | Url,
    model: torch.nn.Module,
    forward: Forward,
    tables: Mapping[str, Table],
    dtype: str | None,
) -> None:
    """`tables` has them by their keys in the graph."""
    require_rules(forward.graph._program)
    if not forward.example or not forward.graph._program.outputs:
        raise InvalidArgumentError("an ONNX model must take a tensor or more, and give one or more")
    ports = ports_of(model, forward.arguments, forward.result)
    backends = {key: table._handle.settled() for key, table in tables.items()}
    manifest = Manifest(forward.arguments, forward.result, [])
    with (
        exporting_to(folder, False) as earlier,
        new_base(folder, earlier, manifest, False) as (draft, suffix),
    ):
        manifest.graph = f"model{suffix}.onnx"
        path = draft / manifest.graph
        with (draft / f"{path.name}.data").open("xb+") as file:
            rows = Rows(Builder(), file)
            rows.append(b"\0")  # an empty file cannot be mapped
            forward.graph.save(draft / GRAPH_FILE)
            with copied_rows(backends, draft) as (copies, _):
                rows.write(copies, {key: table.name for key, table in tables.items()}, dtype)
            # This copy has the weights and rows of the file, however training goes on.
            graph = Graph.load(draft / GRAPH_FILE, tables=rows.tables)
            (draft / GRAPH_FILE).unlink()
            inner = lower(graph._program, list(forward.example.values()), rows)
        require_open_sizes(inner, graph._program, ports)
        path.write_bytes(with_interface(inner, rows.g, ports).SerializeToString())
        check_file(path, graph, forward.example, ports)
