"""Hold a tensor on the card, and work until the file SIGNAL appears, which it does while this is parked.

Usage: parked.py cuda|cpu SIGNAL MIB
"""

from __future__ import annotations

import ctypes
import hashlib
import json
import os
import sys
import time

import torch

DEVICE, SIGNAL = sys.argv[1:3]
FLOATS_IN_MIB = 1 << 18


def digest(tensor: torch.Tensor) -> str:
    """Read it in parts, so that no second copy takes the RAM that parking needs."""
    whole = hashlib.sha256()
    for part in tensor.split(16 * FLOATS_IN_MIB):
        copy = part.cpu()
        whole.update(ctypes.string_at(copy.data_ptr(), copy.numel() * copy.element_size()))
    return whole.hexdigest()


def step(count: torch.Tensor) -> int:
    """Return the time at which the card has done one more step."""
    count += 1
    torch.cuda.synchronize()
    return time.time_ns()


def main() -> None:
    tensor = torch.rand(int(sys.argv[3]) * FLOATS_IN_MIB, device=DEVICE)
    count = torch.zeros(1, dtype=torch.int64, device=DEVICE)
    before = digest(tensor)
    stopped, steps = step(count), 1
    print("ready", torch.__version__, flush=True)
    while True:
        done, steps = step(count), steps + 1
        if os.path.exists(SIGNAL):
            break
        stopped = done
        time.sleep(0.002)
    # The freeze may have come after the last step, so only a further one is surely after the restore.
    resumed, steps = step(count), steps + 1
    facts = {
        "version": torch.__version__,
        "digest_before": before,
        "digest_after": digest(tensor),
        "steps": steps,
        "steps_on_card": count.item(),
        "stopped_ns": stopped,
        "resumed_ns": resumed,
    }
    print("result", json.dumps(facts), flush=True)


if __name__ == "__main__":
    main()
