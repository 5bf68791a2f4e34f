"""Takes nested tuples, lists and dicts apart, and puts them together again."""

from collections.abc import Callable
from typing import Any

from . import required

_MODULE, _FEATURE = "torch.utils._pytree", "searching containers for tensors"

TreeSpec = Any
tree_flatten: Callable[..., tuple[list[Any], TreeSpec]]
tree_flatten = required(f"{_MODULE}:tree_flatten", _FEATURE)
tree_unflatten = required(f"{_MODULE}:tree_unflatten", _FEATURE)
tree_leaves = required(f"{_MODULE}:tree_leaves", _FEATURE)
tree_map_only = required(f"{_MODULE}:tree_map_only", _FEATURE)
