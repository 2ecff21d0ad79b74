"""Waits for a file that nothing makes. On SIGUSR1 it prints where it is, and continues."""

import faulthandler
import signal
import time
from pathlib import Path


def wait_for_data() -> None:
    while not Path("data.ready").exists():
        time.sleep(0.1)


if __name__ == "__main__":
    faulthandler.register(signal.SIGUSR1)
    print("started", flush=True)
    wait_for_data()
    print("finished")
