"""How a service learns that it is to stop."""

import signal
import threading


def stop_on_signal() -> threading.Event:
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # A handler that took the Event's lock could deadlock with the `wait` that it interrupts.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop
