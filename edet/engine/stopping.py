"""Ctrl-C and SIGTERM as requests to save and stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from edet import distributed

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopRequests:
    def __init__(self) -> None:
        self.on_this_rank = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def on_any_rank(self) -> bool:
        """Every rank must call it. It waits for the other hosts, and not for their devices."""
        return any(distributed.gather_objects(self.on_this_rank))

    def _note(self, number: int, _frame: object) -> None:
        # torchrun repeats the terminal's signal to each rank, so only a lone process can tell a second Ctrl-C.
        if self.on_this_rank and number == signal.SIGINT and distributed.world_size() == 1:
            raise KeyboardInterrupt
        self.on_this_rank = True


def ignore_signals(_worker: int) -> None:
    """Schedulers signal every process of a job. Loader workers have to outlive that while the run is saved."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
