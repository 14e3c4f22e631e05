"""Run a script on a CPU build of PyTorch, in a process that holds memory through the simulated libcuda.

Usage: on_simulated_libcuda.py MIB SCRIPT [ARGUMENT...]

torch.cuda.synchronize then calls libcuda, so it blocks while the process is locked.
"""

from __future__ import annotations

import ctypes
import runpy
import sys
from unittest import mock

import torch

cuda, context, block = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(int(sys.argv[1]) << 20)) == 0


def synchronize(device: object = None) -> None:
    assert cuda.cuCtxSynchronize() == 0


mock.patch.object(torch.cuda, "synchronize", synchronize).start()
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")
