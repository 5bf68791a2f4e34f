"""`sparseloom inspect`: print or draw a graph, and describe an export or checkpoints."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from ...core.checks import check_location
from ...core.errors import InvalidArgumentError, SparseloomError
from ...graph.file.outline import Outline
from ...imperative.export.files.folder import Export, read_newest
from ...imperative.export.files.manifest import GRAPH_FILE, MANIFEST_FILE, is_export
from ..files import write_atomically
from ..trainer.model_folder import DESCRIPTION_FILE, export_folder
from .inspect_checkpoint import find_checkpoints, inspect_checkpoints
from .inspect_export import describe_export, show_export

_DRAW_SECONDS = 120


def inspect_path(
    location: str | Path, as_json: bool, drawing: Path | None, verify: bool = False
) -> None:
    path, is_bare_graph = check_location("PATH", location), False
    if isinstance(path, Path):
        if (path / DESCRIPTION_FILE).is_file():
            path = export_folder(path)
        is_bare_graph = (path / GRAPH_FILE).exists() and not (path / MANIFEST_FILE).exists()
    if is_export(path) and not is_bare_graph:
        # The graph comes first, since a later version soon takes its file away.
        found = read_newest(
            path, lambda export: (_outline(export), describe_export(export, verify))
        )
        assert found is not None
        _show(*found, as_json, drawing)
    elif isinstance(path, Path) and (not path.is_dir() or (path / GRAPH_FILE).exists()):
        _show(Outline(path / GRAPH_FILE if path.is_dir() else path), None, as_json, drawing)
    elif (checkpoints := find_checkpoints(path)) is None:
        raise InvalidArgumentError(
            f"{path} holds no {GRAPH_FILE} and no checkpoint; name a graph file, an "
            "exported model or a folder of checkpoints"
        )
    elif drawing is not None:
        raise InvalidArgumentError(f"{path} holds no graph to draw; leave out --draw")
    else:
        inspect_checkpoints(checkpoints, as_json)


def _outline(export: Export) -> Outline | None:
    if export.manifest.is_onnx:
        return None
    name = export.manifest.graph
    return Outline(str(export.folder / name), export.read(name))


def _show(
    outline: Outline | None, export: dict[str, Any] | None, as_json: bool, drawing: Path | None
) -> None:
    if drawing is not None:
        if outline is None:
            raise InvalidArgumentError("an ONNX model has no graph of ours; leave out --draw")
        write_atomically(drawing, _draw(outline.to_dot().encode(), drawing))
    if as_json:
        facts = (outline.to_dict() if outline else {}) | ({"export": export} if export else {})
        print(json.dumps(facts, indent=2))
        return
    if outline is not None:
        print(outline)
    if export is not None:
        show_export(export)


def _draw(dot: bytes, drawing: Path) -> bytes:
    kind = drawing.suffix.lower().removeprefix(".")
    if kind in ("dot", "gv"):
        return dot
    if kind not in ("png", "svg"):
        raise InvalidArgumentError(f"cannot draw {drawing}; name a .svg, .png, .dot or .gv file")
    if (program := shutil.which("dot")) is None:
        raise SparseloomError(
            f"drawing {drawing} needs Graphviz's `dot`; install Graphviz, or name a .dot file"
        )
    try:
        done = subprocess.run(
            [program, f"-T{kind}"], input=dot, capture_output=True, timeout=_DRAW_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        raise SparseloomError(
            f"Graphviz did not lay the graph out in {_DRAW_SECONDS} s; name a .dot file"
        ) from error
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise SparseloomError(f"Graphviz could not draw {drawing}: {reason:.500}")
    return done.stdout
