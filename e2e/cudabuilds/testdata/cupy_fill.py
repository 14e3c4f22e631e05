"""Grows until CuPy's own error."""

import os

import cupy
from steps import MIB, wait_for

free, total = cupy.cuda.Device().mem_info
arrays = []
try:
    while True:
        arrays.append(cupy.empty(32 * MIB, dtype=cupy.uint8))
except cupy.cuda.memory.OutOfMemoryError:
    print("chose to fill", free // MIB, "MiB free of", total // MIB)
wait_for(os.environ["DONE"])
