"""Compares a written ONNX model, in onnxruntime, with the graph that it came from."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnxruntime
import torch

from ....core.errors import TraceError
from ....graph.graph import Graph
from ..batch_sizes import isolated
from ..example import first_rows
from .interface import Port

_REMEDY = "compute that in another way, or export without format='onnx'"


def _variants(example: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, list[torch.Tensor]]]:
    whole = list(example.values())
    yield "the example", whole
    yield "the example twice over", [torch.cat([e, e]) if e.ndim else e for e in whole]
    for rows in (1, 0):
        cut = first_rows(example, rows)
        yield f"a batch of {rows}", cut[0] if cut else [e[:rows] if e.ndim else e for e in whole]
    for size in sorted({each.shape[1] for each in whole if each.ndim > 1} - {0, 1}):
        for length in (1, size + 1):
            places = torch.arange(length) % size
            changed = [e[:, places] if e.shape[1:2] == (size,) else e for e in whole]
            yield f"a length of {length} in place of {size}", changed


def check_file(
    path: Path, graph: Graph, example: Mapping[str, torch.Tensor], ports: Sequence[Port]
) -> None:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    except Exception as error:
        cause = str(error).replace(str(path), path.name)
        raise TraceError(f"onnxruntime cannot load the model ({cause}); {_REMEDY}") from error
    for what, tensors in _variants(example):
        try:
            with torch.no_grad():
                expected = isolated(graph, lambda given: graph(*given), tensors)
        except Exception:
            if what == "the example":
                raise
            continue  # the model does not take this one
        try:
            feed = {
                port.name: (each.T.flatten() if port.keys else each).contiguous().numpy(force=True)
                for port, each in zip(ports, tensors, strict=False)
            }
            found = session.run(None, feed)
        except Exception as error:
            message = f"the ONNX model fails on {what} in onnxruntime ({error})"
            if what != "a batch of 0":
                raise TraceError(f"{message}; {_REMEDY}") from error
            warnings.warn(f"{message}; send it no empty batch", stacklevel=4)
            continue
        for port, own, wanted in zip(ports[len(tensors) :], found, expected, strict=True):
            tolerance = (0.05 if wanted.element_size() < 4 else 1e-3) * wanted.is_floating_point()
            # Rounding follows the size of a sum's terms, for which its neighbours stand in.
            sizes = wanted.double().nan_to_num(0, 0, 0).abs().flatten()
            slack = tolerance * max(float(sizes.median()) if len(sizes) else 0, 0.1)
            try:
                torch.testing.assert_close(
                    torch.from_numpy(own), wanted.cpu(), rtol=tolerance, atol=slack, equal_nan=True
                )
            except AssertionError as error:
                raise TraceError(
                    f"the ONNX model gives another {port.name} than the model for {what} "
                    f"({' '.join(str(error).split())}). It draws random numbers, or torch's "
                    f"exporter mistranslates an operator; {_REMEDY}"
                ) from error
