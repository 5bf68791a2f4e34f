"""The ONNX rules of the built-in ops. Importing this declares them."""

from . import aten, guards, lookups, retrieval

__all__ = ["aten", "guards", "lookups", "retrieval"]
