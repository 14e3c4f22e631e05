"""Runs the steps in its arguments with PyTorch. Sizes are in MiB.

take SIZE   allocates, and dies of PyTorch's error
try SIZE    allocates, and prints "tried SIZE granted" or "tried SIZE refused"
fill        grows until PyTorch's error, and prints what CUDA showed at first
await PATH  waits for a file
say LABEL   prints the label and the attempt's number
"""

import os
import sys

import torch
from steps import MIB, wait_for

tensors = []


def take(mib: int) -> None:
    tensors.append(torch.zeros(mib * MIB, dtype=torch.uint8, device="cuda"))


def granted(mib: int) -> bool:
    try:
        take(mib)
    except torch.OutOfMemoryError:
        return False
    return True


words = iter(sys.argv[1:])
for step in words:
    if step == "take":
        take(int(next(words)))
    elif step == "try":
        size = int(next(words))
        print("tried", size, "granted" if granted(size) else "refused")
    elif step == "fill":
        free, total = torch.cuda.mem_get_info()
        while granted(32):
            pass
        print("chose to fill", free // MIB, "MiB free of", total // MIB)
    elif step == "await":
        wait_for(next(words))
    elif step == "say":
        print(next(words), os.environ["GPUSHARE_ATTEMPT"])
    else:
        sys.exit(f"{step} is no step")
