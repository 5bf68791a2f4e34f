"""`load_checkpoint`'s `rename`: from paths in a checkpoint to paths in the model."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

from ...core.checks import suggestion
from ...core.errors import InvalidArgumentError
from .rank_state import OUTSIDE

Rename: TypeAlias = Mapping[str, str | None]


def check_rename(rename: Rename | None) -> Rename:
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping) or not all(
        isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items()
    ):
        raise InvalidArgumentError(
            f"rename must be a dict from saved names to new ones or None, got {rename!r:.100}"
        )
    return dict(rename)


class Renaming:
    """An old name stands for the start of paths if any saved path starts so, and else for inner
    parts. All apply at once, so two names can be swapped. Of two at one place the longer holds.
    A feature's name is one part, even if it has dots."""

    def __init__(
        self,
        rename: Rename,
        saved: Collection[str],
        own: Collection[str],
        features: Mapping[str, str],
    ) -> None:
        """Raises a ValueError for a name that leads from or to nowhere.

        `features` has the name of the feature with which a saved path ends.
        """
        self._rename, self._features = rename, features
        self._leading = {
            old for old in rename if any(_starts(e, old, features.get(e, "")) for e in saved)
        }
        results: dict[str, list[str | None]] = {old: [] for old in rename}
        for new, used in map(self._apply, saved):
            for old in used:
                results[old].append(new)
        for old, paths in results.items():
            if not paths:
                parts = {*saved, *features.values()}
                for path in saved:
                    parts.update(path.removesuffix(features.get(path, "")).split("."))
                raise ValueError(
                    f"rename has {old!r}{suggestion(old, sorted(parts))}, which applies to none of "
                    f"its weights and tables: {list(saved)!r:.500}"
                )
            if any(paths) and not any(path in own for path in paths):
                raise ValueError(
                    f"renaming {old!r} to {rename[old]!r} gives {paths!r:.200}, which the model "
                    f"lacks; it has {list(own)!r:.500}"
                )

    def __call__(self, path: str) -> str | None:
        """None for what is to be left out."""
        return self._apply(path)[0]

    def of_keys(self, owners: Mapping[str, str]) -> dict[str, str]:
        """From each saved path and what it belongs to, the same under the new paths."""
        olds: dict[str, str] = {}
        for old, owner in owners.items():
            if (new := self(old)) is not None and owners[olds.setdefault(new, old)] != owner:
                raise ValueError(
                    f"rename gives both {olds[new]!r} and {old!r} the name {new!r}; rename one of "
                    "them to None to leave it out"
                )
        return {new: owners[old] for new, old in olds.items()}

    def _apply(self, path: str) -> tuple[str | None, list[str]]:
        """The new path, and the old names that had a part in it."""
        rest, used, feature = path, [], self._features.get(path, "")
        parts: list[str | None] = []
        while rest or not parts:
            olds = [old for old in self._rename if (old in self._leading) == (not parts)]
            old = max((old for old in olds if _starts(rest, old, feature)), key=len, default=None)
            if old is None:
                part, _, rest = (rest, "", "") if rest == feature else rest.partition(".")
                parts.append(part)
            else:
                parts.append(self._rename[old])
                rest = rest[len(old) :].removeprefix(".")
                used.append(old)
        if None in parts:
            return None, used
        return ".".join(filter(None, parts)) if used else path, used


def _starts(path: str, start: str, feature: str) -> bool:
    """The empty name stands for the whole model. The path ends with the name `feature`."""
    if not start:
        return not path.startswith(OUTSIDE)
    splits_feature = 0 < len(path) - len(start) <= len(feature)
    return f"{path}.".startswith(f"{start}.") and not splits_feature
