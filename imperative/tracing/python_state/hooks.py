"""Makes the instances of a class report each use of an attribute, for the length of a capture."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from .places import MISSING, class_entry

HOOKED_METHODS = ("__getattribute__", "__setattr__", "__delattr__")

# Called with the hook's frame, the instance, the attribute's name, and whether it is written.
Report = Callable[[FrameType, Any, str, bool], None]


class AttributeHooks:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._replaced: dict[type, dict[str, Any]] = {}

    def install(self, kind: type) -> None:
        if kind not in self._replaced:
            self._replaced[kind] = {}
            for method in HOOKED_METHODS:
                own = vars(kind).get(method, MISSING)
                type.__setattr__(kind, method, self._hook(kind, method, own))
                self._replaced[kind][method] = own

    def remove(self) -> None:
        while self._replaced:
            kind, methods = self._replaced.popitem()
            for method, own in methods.items():
                class_entry(kind).write(None, method, own)

    def own_method(self, kind: type, method: str) -> Any:
        """What the class itself defines under that name, or `MISSING`."""
        return self._replaced.get(kind, vars(kind)).get(method, MISSING)

    def _hook(self, kind: type, method: str, own: Any) -> Callable[..., Any]:
        report, writes = self._report, method != "__getattribute__"

        def hook(instance: Any, name: str, *value: Any) -> Any:
            if type(instance) is kind:  # a subclass has hooks of its own
                report(sys._getframe(), instance, name, writes)
            if own is MISSING:
                return getattr(super(kind, instance), method)(name, *value)
            return own.__get__(instance)(name, *value)

        return hook
