"""Holds back Ctrl-C and requests to end, over work that must not stop halfway."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_ENDING = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")


@contextmanager
def signals_held() -> Iterator[list[int]]:
    """Yields the list of the signals that arrive. They take effect on leaving."""
    arrived: list[int] = []

    def deliver() -> None:
        for number in dict.fromkeys(arrived):
            signal.raise_signal(number)

    with ExitStack() as stack:
        stack.callback(deliver)
        # Only the main thread may set a handler.
        if threading.current_thread() is threading.main_thread():
            for number in (getattr(signal, n) for n in _ENDING if hasattr(signal, n)):
                handler = signal.getsignal(number)
                if handler not in (None, signal.SIG_IGN):
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, lambda number, _: arrived.append(number))
        yield arrived
