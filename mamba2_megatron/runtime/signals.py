"""The signals that ask a job to save and stop."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def hangup_is_ignored() -> bool:
    """As under nohup, whose user wants the job to outlive the terminal."""
    return signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


@contextmanager
def restoring_handlers() -> Iterator[None]:
    """Left in place, a handler would make this process and its later children ignore SIGTERM."""
    before = {number: signal.getsignal(number) for number in signal.valid_signals()}
    try:
        yield
    finally:
        for number, handler in before.items():
            if handler is not None and signal.getsignal(number) != handler:  # None: set from C
                signal.signal(number, handler)


@contextmanager
def on_stop_signal(action: Callable[[int], None]) -> Iterator[None]:
    """Call `action` with the number of each stop signal, in place of ending the process."""
    numbers = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]
    if not hangup_is_ignored():
        numbers.append(signal.SIGHUP)
    owner = os.getpid()

    def handle(number: int, _frame: object) -> None:
        if os.getpid() == owner:
            action(number)
        else:  # a forked worker, which has nothing to save
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    with restoring_handlers():
        for number in numbers:
            signal.signal(number, handle)
        yield
