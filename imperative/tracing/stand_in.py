"""`StandIn`: what a model gets, during an export, in place of a tensor that no graph can hold."""

from typing import Any, NoReturn

from ...core.errors import TraceError
from .recorder import Recorder


class StandIn:
    """A subclass answers the few uses that a graph can repeat. Any other gives its `refusal`."""

    refusal: str

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def refuse(self, *_: Any) -> NoReturn:
        self._recorder.refuse(self.refusal)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        self.refuse()

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise TraceError(cls.refusal)

    __iter__ = __len__ = __eq__ = __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = refuse
    __hash__ = object.__hash__

    def __getitem__(self, index: Any) -> Any:
        self.refuse()
