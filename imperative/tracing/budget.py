"""Decides when capturing a function yet again would cost more than its graphs save."""

_MOST_IN_A_ROW = 12
# A capture takes as long as hundreds of steps. It costs one credit, which replays earn back.
_MOST_CREDIT = 64
_CREDIT_OF_A_REPLAY = 1 / 500
_FIRST_RETRY = 256


class CaptureBudget:
    def __init__(self) -> None:
        self._in_a_row, self._credit = 0, float(_MOST_CREDIT)
        self._denied, self._retry_at = 0, _FIRST_RETRY

    def note_replay(self) -> None:
        self._in_a_row = 0
        if self._credit < _MOST_CREDIT:
            self._credit += _CREDIT_OF_A_REPLAY

    def spend(self) -> bool:
        """Whether to capture. Ever more rarely it tries again, in case things have settled."""
        if self._in_a_row < _MOST_IN_A_ROW and self._credit >= 1:
            self._in_a_row, self._credit = self._in_a_row + 1, self._credit - 1
            return True
        self._denied += 1
        if self._denied < self._retry_at:
            return False
        self._retry_at *= 2
        return True
