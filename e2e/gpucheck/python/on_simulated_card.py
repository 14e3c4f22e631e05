"""Run a script on a CPU build of PyTorch, and put the memory that it would take on a simulated card.

Usage: on_simulated_card.py '["WORKLOAD", "OPTION", ...]' SCRIPT [ARGUMENT...]

The script's own lines all run. Only CUDA's allocator is replaced: large blocks count against the task's cap or
CUDA's total, and the simulated workload holds them.
"""

from __future__ import annotations

import ctypes
import json
import os
import runpy
import subprocess
import sys
import weakref
from typing import Any
from unittest import mock

import torch

MIB = 1 << 20
# Reports from H100s give 748 MiB for plain training, and more with more libraries.
OUTSIDE_ALLOCATOR_MIB = 850
NETWORK_MIB = 100
WORKLOAD: list[str] = json.loads(sys.argv.pop(1))


def total_mib() -> int:
    """In a task, libcuda knows the total, which is the limiter's if the task has one."""
    if "GPUSHARE_MEMORY_MIB" not in os.environ:
        return int(subprocess.check_output([*WORKLOAD, "total"]))
    cuda, total = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
    assert cuda.cuInit(0) == 0 and cuda.cuDeviceTotalMem_v2(ctypes.byref(total), 0) == 0
    return total.value // MIB


TOTAL_MIB = total_mib()
CAP_MIB = int(os.environ.get("GPUSHARE_CAP_MIB", TOTAL_MIB))

real_empty = torch.empty
blocks: list[Any] = []
holders: list[subprocess.Popen[bytes]] = []
held_mib = 0


def reserved_mib() -> int:
    alive: list[int] = [block().numel() for block in blocks if block() is not None]
    return NETWORK_MIB + sum(alive) // MIB


def empty(*args: Any, **kwargs: Any) -> torch.Tensor:
    if kwargs.get("dtype") != torch.uint8:
        return real_empty(*args, **kwargs)
    block = real_empty(*args, **{**kwargs, "device": "meta"})
    if reserved_mib() + block.numel() // MIB > CAP_MIB:
        raise torch.cuda.OutOfMemoryError("the simulated allocator is at its cap")
    blocks.append(weakref.ref(block))
    return block


def synchronize(device: object = None) -> None:
    """A workload cannot be told to grow, so one more takes the difference."""
    global held_mib
    more = OUTSIDE_ALLOCATOR_MIB + reserved_mib() - held_mib
    if more > 0:
        holder = subprocess.Popen([*WORKLOAD, f"use {more}MiB", "say held", "forever"], stdout=subprocess.PIPE)
        holders.append(holder)
        assert holder.stdout is not None and holder.stdout.readline(), "the simulated card refused"
        held_mib += more


STAND_INS = {
    "synchronize": synchronize,
    "mem_get_info": lambda: (0, TOTAL_MIB * MIB),
    "memory_reserved": lambda: reserved_mib() * MIB,
    "max_memory_reserved": lambda: reserved_mib() * MIB,
}
for name, stand_in in STAND_INS.items():
    # With autospec, a call that the real function would refuse fails here too.
    mock.patch.object(torch.cuda, name, autospec=True, side_effect=stand_in).start()
torch.empty = empty

del sys.argv[0]
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    for holder in holders:
        holder.kill()
