"""What the scripts beside this one have in common."""

import os
import time

MIB = 1 << 20


def wait_for(path: str) -> None:
    while not os.path.exists(path):
        time.sleep(0.02)
