"""`load_model`: runs what `export` wrote."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NoReturn

import torch

from ...core.errors import CheckpointError, InvalidArgumentError, SparseloomError
from ...core.files import published
from ...core.tensor_spec import Size, TensorSpec
from ...graph.graph import Graph
from ..table import Table
from .folder import (
    GRAPH_FILE,
    MANIFEST_FILE,
    Manifest,
    checked_file,
    damaged,
    folder_at,
    read_manifest,
    table_file,
)
from .nesting import Layout, assemble, take_apart
from .tables import read_table_file

_ATTEMPTS = 5


class ExportedModel(torch.nn.Module):
    """What `load_model` returns. Call it like the model that was exported; it gives no gradients.

    Attributes:
        graph: The forward pass, with the dense weights.
        tables: The `Table`s that it reads, by module path.
    """

    def __init__(
        self, graph: Graph, tables: Mapping[str, Table], arguments: Layout, result: Layout
    ) -> None:
        super().__init__()
        self.graph, self.tables = graph, MappingProxyType(dict(tables))
        self._arguments, self._result = arguments, result
        self.eval()

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        """Run the model.

        Args:
            *arguments: Nested as in the export's example, with its dtypes and its plain values.
            **keywords: None are accepted.

        Returns:
            The result, nested as the model's was.

        Raises:
            InvalidArgumentError: The arguments do not fit.
        """
        if keywords:
            raise InvalidArgumentError(
                f"an exported model takes no keywords, got {list(keywords)}; pass its arguments "
                "by position, as in the example"
            )
        tensors = dict(take_apart(self._arguments, arguments, "arguments"))
        sizes: dict[str, Size] = {}
        for (label, tensor), value in zip(tensors.items(), self.graph.inputs, strict=True):
            if not value.spec.accepts(found := TensorSpec.of(tensor), sizes):
                raise InvalidArgumentError(f"{label} is {found}; pass a tensor of {value.spec}")
        with torch.no_grad():
            return assemble(self._result, iter(self.graph(*tensors.values())))

    def extra_repr(self) -> str:
        return f"nodes={len(self.graph.nodes)}, tables={len(self.tables)}"

    def __getstate__(self) -> NoReturn:
        raise InvalidArgumentError(
            "an exported model cannot be copied or pickled; call load_model on its folder again"
        )


def load_model(path: str | os.PathLike[str]) -> ExportedModel:
    """Load an exported model. Its source is not needed, and nothing is unpickled.

    Args:
        path: A folder that `export` wrote. It may be replaced during the call.

    Returns:
        The model, with private copies of its tables.

    Raises:
        CheckpointError: A file is missing, damaged or of a newer format.
        InvalidArgumentError: The model uses an op whose module has not been imported.
    """
    target = folder_at(path)
    for _ in range(_ATTEMPTS):
        folder = published(target)
        before = _identity(folder)
        try:
            model = _load(folder, read_manifest(folder))
        except SparseloomError:
            if _identity(folder) == before and published(target) == folder:
                raise
        else:
            if _identity(folder) == before:
                return model
    raise CheckpointError(
        f"{target} was replaced during each of {_ATTEMPTS} attempts to load it; export less often"
    )


def _identity(folder: Path) -> tuple[int, int] | None:
    """Changes when a new export takes the folder's place."""
    try:
        status = (folder / MANIFEST_FILE).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _load(folder: Path, manifest: Manifest) -> ExportedModel:
    graph_file = checked_file(folder, GRAPH_FILE, manifest)
    by_key, by_name = {}, {}
    for number, entry in enumerate(manifest.tables):
        table = read_table_file(checked_file(folder, table_file(number), manifest), entry.table)
        by_key[entry.key] = by_name[entry.name] = table
    graph = Graph.load(graph_file, tables=by_key)
    for layout, values in ((manifest.arguments, graph.inputs), (manifest.result, graph.outputs)):
        try:
            assemble(layout, counter := itertools.count())
        except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
            raise damaged(folder / MANIFEST_FILE, repr(error)) from error
        if next(counter) != len(values):
            raise damaged(folder / MANIFEST_FILE, f"its layouts do not fit {GRAPH_FILE}")
    return ExportedModel(graph, by_name, manifest.arguments, manifest.result)
