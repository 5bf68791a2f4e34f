"""`EmbeddingCollection`: many features in one fused lookup."""

import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any

import torch

from ...core.checks import check_word
from ...core.errors import InvalidArgumentError
from ...core.torch_private.training import metadata_of
from ...store.names import seed_from_name
from ..table import Table, private_table
from .inputs import BagTensors, bags_by_feature, bags_of
from .table_module import OneDimModule, TableModule


class FeatureModule(TableModule):
    """A module with a table for each feature, which several may share."""

    _tables: dict[str, Table]

    @property
    def features(self) -> list[str]:
        """In the order of the output."""
        return list(self._tables)

    @property
    def tables(self) -> Mapping[str, Table]:
        """Each feature's table."""
        return MappingProxyType(self._tables)

    def _take_tables(self, tables: dict[str, Table], draws_seed: Mapping[Table, bool]) -> None:
        """`draws_seed` has those that the module has made."""
        self._tables = tables
        by_prefix = self._tables_by_prefix().items()
        self._made = {prefix: draws_seed[each] for prefix, each in by_prefix if each in draws_seed}

    def _inputs(self, batch: Any) -> dict[str, BagTensors]:
        return bags_by_feature(batch, self.features)

    def _ids_in(self, given: Any) -> Iterable[tuple[Table, torch.Tensor]]:
        return [(self._tables[name], bags[0]) for name, bags in self._inputs(given).items()]

    def _tables_of(self, features: Iterable[Any]) -> tuple[Table, ...]:
        """No features stand for all."""
        tables = self._tables
        return tuple([tables[name] for name in features]) if features else (*tables.values(),)

    def _tables_by_prefix(self) -> Mapping[str, Table]:
        # Sorted, so that what a model and its optimizer saved fits any order of the features.
        first: dict[Table, str] = {}
        for feature in sorted(self._tables):
            first.setdefault(self._tables[feature], feature)
        return {f"tables.{feature}.": table for table, feature in first.items()}


class EmbeddingCollection(FeatureModule, OneDimModule):
    """Looks up and pools many features in one call.

    Args:
        features: A list of names, each with a table of its own. To share tables, a dict from each
            feature to a `Table` or to a label: features with equal labels get one new table.
        dim, mode, padding_id, device, **table_options: As for `EmbeddingBag`.

    Raises:
        InvalidArgumentError: A feature is listed twice, or an option is wrong.

    Example:
        >>> features = sl.EmbeddingCollection(["user", "item"], 4)
        >>> features({"user": torch.tensor([1, 2, 3]), "item": torch.tensor([[4, 5]] * 3)}).shape
        torch.Size([3, 2, 4])
    """

    def __init__(
        self,
        features: Iterable[str] | Mapping[str, str | Table],
        dim: int,
        *,
        mode: str = "sum",
        padding_id: int | None = None,
        device: Any = None,
        **table_options: Any,
    ) -> None:
        super().__init__(dim, mode, padding_id, device)
        sources = _sources(features)
        seed = table_options.pop("seed", None)
        tables: dict[str | Table, Table] = {}
        for source in dict.fromkeys(sources.values()):
            if isinstance(source, Table):
                tables[source] = self._existing(source)
            else:
                tables[source] = labelled_table(source, dim, seed, **table_options)
        if table_options and all(isinstance(source, Table) for source in tables):
            raise InvalidArgumentError(
                f"{', '.join(table_options)} cannot be set for tables that exist; "
                "give them to create_table()"
            )
        made = {table: seed is None for source, table in tables.items() if isinstance(source, str)}
        self._take_tables({feature: tables[source] for feature, source in sources.items()}, made)

    def forward(self, batch: Any) -> torch.Tensor:
        """Pool each feature's bags.

        Args:
            batch: One of:

                - ids `[batch, features]`;
                - `(values, offsets)` or `(values, offsets, weights)`, feature by feature, with
                  features x batch + 1 offsets;
                - a dict from each feature to ids `[batch]` or `[batch, length]`, a nested tensor,
                  or such a tuple with batch + 1 offsets;
                - a TorchRec `KeyedJaggedTensor`, also with `inverse_indices`.

        Returns:
            `[batch, features, dim]`.

        Raises:
            InvalidArgumentError: A feature is missing, or the batch sizes differ.
        """
        return self._pool((), self.mode, self.padding_id, *bags_of(batch, self.features))

    def extra_repr(self) -> str:
        names = self.features
        shown = str(names) if len(names) <= 8 else f"[{names[0]!r}, ..., {names[-1]!r}]"
        tables = f"tables={len(self._tables_by_prefix())}"
        return f"{shown}, " + self._describe(f"mode={self.mode!r}", tables)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Beside torch's version of the module, so that the keys stay the same.
        metadata_of(destination).setdefault(prefix[:-1], {})["features"] = self.features

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, *rest: Any
    ) -> None:
        saved = metadata.get("features", [])
        places = {name: place for place, name in enumerate(self._tables)}
        if moved := [name for place, name in enumerate(saved) if places.get(name, place) != place]:
            warnings.warn(
                f"the features {moved!r:.200} were saved in the order {saved!r:.300}, and this "
                f"collection has {self.features!r:.300}. Each table gets its own rows, but layers "
                "that read the output by position were trained on the saved order",
                RuntimeWarning,
                stacklevel=1,
            )
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)


def labelled_table(label: str, /, dim: int, seed: int | None = None, **options: Any) -> Table:
    """The label goes into the seed, so one seed for a module gives each table its own values."""
    own_seed = None if seed is None else check_word("seed", seed) ^ seed_from_name(label)
    return private_table(label, dim, seed=own_seed, **options)


def check_feature_names(names: list[Any]) -> None:
    if not names or not all(isinstance(name, str) and name for name in names):
        raise InvalidArgumentError(f"features must be one or more names, got {names!r:.200}")


def _sources(features: Any) -> dict[str, str | Table]:
    # A set is refused since its order, and so the output's, differs between processes.
    if isinstance(features, (str, set, frozenset)) or not isinstance(features, Iterable):
        raise InvalidArgumentError(f"features must be a list or a dict, got {features!r:.100}")
    names = list(features)
    check_feature_names(names)
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InvalidArgumentError(
            f"the feature {name!r} is listed {count} times; to share a table, give a dict from "
            "distinct features to one label"
        )
    sources = dict(features) if isinstance(features, Mapping) else {name: name for name in names}
    for name, source in sources.items():
        if not isinstance(source, (str, Table)):
            raise InvalidArgumentError(
                f"the feature {name!r} must map to a label or a Table, got {source!r:.100}"
            )
    return sources
