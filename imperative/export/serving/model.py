"""`load_model`: runs what `export` wrote."""

import os
from collections.abc import Mapping
from threading import get_ident
from typing import Any, NoReturn

import torch

from ....core.checks import check_location, check_seconds
from ....core.dispatch import chosen_interpreter
from ....core.errors import InvalidArgumentError
from ....core.torch_private.compiler import hidden_from_compile
from ....graph.graph import Graph
from ...table import Table
from ...tracing.context import current_capture, refuse_in_trace
from .follower import Follower


class ExportedModel(torch.nn.Module):
    """What `load_model` returns. Call it like the model that was exported; it gives no gradients.

    Threads may share it. Each call sees the dense weights and the rows of exactly one version.
    """

    def __init__(self, follower: Follower) -> None:
        super().__init__()
        self._follower = follower
        self.eval()

    @property
    def graph(self) -> Graph:
        """The forward pass, with the present version's dense weights."""
        return self._follower.version.graph

    @graph.setter
    def graph(self, graph: Graph) -> None:
        self._follower.version.replace_graph(graph)

    @property
    def tables(self) -> Mapping[str, Table]:
        """The `Table`s that it reads, by module path. A refresh may replace them with others."""
        return self._follower.version.tables.by_name

    @property
    def version(self) -> int:
        """The number of the version that answers. A folder's exports count from 1."""
        return self._follower.version.export.manifest.number

    @property
    def refresh_error(self) -> Exception | None:
        """Why the latest refresh failed, or None if it did not."""
        return self._follower.error

    @hidden_from_compile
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
        follower, thread = self._follower, get_ident()
        if chosen_interpreter() is not None or torch.compiler.is_exporting():
            return self._copy_into_graph(arguments)
        gate = follower.gate
        try:
            gate.callers.add(thread)
            if gate.due:
                gate.let_pass()
            return follower.version(arguments)
        finally:
            gate.callers.discard(thread)

    def _copy_into_graph(self, arguments: tuple[Any, ...]) -> Any:
        follower = self._follower
        with follower.lock:
            follower.gate.change()
            version = follower.version
            version.tables.must_stay = True
            if capture := current_capture():
                capture.watch_value(lambda: follower.version)
            return version(arguments)

    def refresh(self) -> bool:
        """Move to the folder's newest version. Calls wait only while prepared changes go in.

        Returns:
            Whether there was a new one.

        Raises:
            CheckpointError: A file that it needs is missing or damaged. The model is unchanged.
        """
        refuse_in_trace("refreshing a model")
        return self._follower.refresh()

    def stop_following(self) -> None:
        """End the thread that `follow` started. The model keeps answering, and can be refreshed."""
        self._follower.follow(None)

    def extra_repr(self) -> str:
        return f"nodes={len(self.graph.nodes)}, tables={len(self.tables)}"

    def __getstate__(self) -> NoReturn:
        raise InvalidArgumentError(
            "an exported model cannot be copied or pickled; call load_model on its folder again"
        )


def load_model(
    path: str | os.PathLike[str],
    *,
    mmap: bool = False,
    follow: float | None = None,
    verify: bool = False,
) -> ExportedModel:
    """Load an exported model. Its source is not needed, and nothing is unpickled.

    Args:
        path: A folder or URL that `export` wrote. It may get a new version during the call.
        mmap: Read the rows in their files, which processes then share, in place of private copies.
            Of those files only the sizes, headers and last bytes are checked. From a URL they are
            downloaded to the temporary folder and checked whole, and only forks share them.
        follow: Refresh in the background, every so many seconds. A failure is logged, and kept as
            `refresh_error`.
        verify: Check every byte of mapped files too, now and at each new base.

    Returns:
        The model.

    Raises:
        CheckpointError: A file is missing, damaged or of a newer format, or the store fails.
        InvalidArgumentError: The model uses an op whose module has not been imported.

    Example:
        >>> model, ids = sl.Embedding(2), torch.tensor([7, 8])
        >>> sl.export(model, ids, "items", incremental=True)
        >>> loaded = sl.load_model("items", mmap=True)
        >>> model.table.put([7], [[1.0, 2.0]])
        >>> sl.export(model, ids, "items", incremental=True)
        >>> loaded.refresh(), loaded.version, loaded(ids[:1])
        (True, 2, tensor([[1., 2.]]))
    """
    period = None if follow is None else check_seconds("follow", follow)
    follower = Follower(check_location("an export's path", path), bool(mmap), bool(verify))
    follower.follow(period)
    return ExportedModel(follower)
