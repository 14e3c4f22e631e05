"""Have a framework take GPU memory until it is refused, print the result, and hold on to the memory.

Usage: fill.py FRAMEWORK cuda|cpu
"""

from __future__ import annotations

import importlib.util
import json
import os
import signal
import sys
from typing import Any, Callable

SHARE_MIB = int(os.environ["GPUSHARE_MEMORY_MIB"])
BUDGET_MIB = int(os.environ.get("GPUSHARE_CAP_MIB", SHARE_MIB))
# Even, since PyTorch rounds to 2 MiB, and below the 2 GiB at which XLA's indexes may overflow.
CHUNK_MIB = min(max(16, SHARE_MIB // 128 * 2), 1024)
held: list[object] = []


def fill(allocate: Callable[[int], object], on_card: bool) -> dict[str, Any]:
    """Stop just past the share, so that a missing cap costs no more than that."""
    refusal = ""
    try:
        for _ in range(SHARE_MIB // CHUNK_MIB + 1 if on_card else 1):
            held.append(allocate(CHUNK_MIB << 20))
    except Exception as error:  # each framework has a class of its own
        refusal = str(error)
        if not any(text in refusal.lower() for text in ("out of memory", "resource_exhausted")):
            raise
    return {"held_mib": len(held) * CHUNK_MIB, "refusal": refusal}


def wrapped(function: object) -> bool:
    return getattr(getattr(function, "__code__", None), "co_filename", "").startswith("/.gpushare/")


def try_torch(want_card: bool) -> dict[str, Any]:
    import torch

    cuda_build = torch.version.cuda is not None
    device = "cuda" if want_card and cuda_build else "cpu"
    # A kernel that is not cuBLAS's, whose workspace would count toward the cap.
    assert torch.arange(100, device=device).sum().item() == 4950
    return {
        "version": torch.__version__,
        "cuda_build": cuda_build,
        "hooked": wrapped(torch.cuda.set_per_process_memory_fraction),
        **fill(lambda size: torch.empty(size, dtype=torch.uint8, device=device), device == "cuda"),
    }


def try_torch_probed(want_card: bool) -> dict[str, Any]:
    # Libraries probe like this long before the real import.
    assert importlib.util.find_spec("torch") is not None
    return try_torch(want_card)


def try_jax(want_card: bool) -> dict[str, Any]:
    cuda_build = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in range(11, 20))
    on_card = want_card and cuda_build
    # Left to choose, JAX would hide a broken CUDA by falling back to the CPU.
    os.environ["JAX_PLATFORMS"] = "cuda" if on_card else "cpu"
    import jax

    return {
        "version": jax.__version__,
        "cuda_build": cuda_build,
        "hooked": "XLA_PYTHON_CLIENT_MEM_FRACTION" in os.environ,
        **fill(lambda size: jax.numpy.zeros(size // 4, "float32").block_until_ready(), on_card),
    }


def try_cupy(want_card: bool) -> dict[str, Any]:
    import cupy

    result = {"version": cupy.__version__, "cuda_build": True, "hooked": "CUPY_GPU_MEMORY_LIMIT" in os.environ}
    return {**result, **fill(lambda size: cupy.empty(size, "uint8"), True)} if want_card else result


def try_catboost(want_card: bool) -> dict[str, Any]:
    import catboost
    import catboost.utils
    import numpy

    cuda_build = want_card and catboost.utils.get_gpu_device_count() > 0
    rows = numpy.random.default_rng(1).random((2000, 10))
    # It takes its whole part of the card for the fit, which must last long enough for the watchdog to see.
    model = catboost.CatBoostRegressor(
        task_type="GPU" if cuda_build else "CPU",
        iterations=300 if cuda_build else 5,
        verbose=False,
        allow_writing_files=False,
    )
    model.fit(rows, rows.sum(axis=1))
    return {
        "version": catboost.__version__,
        "cuda_build": cuda_build,
        "hooked": wrapped(catboost.core.CatBoost._prepare_train_params),
    }


FRAMEWORKS = {
    "torch": try_torch,
    "torch-probed": try_torch_probed,
    "jax": try_jax,
    "cupy": try_cupy,
    "catboost": try_catboost,
}

if __name__ == "__main__":
    found = FRAMEWORKS[sys.argv[1]](sys.argv[2] == "cuda")
    print("result", json.dumps({"share_mib": SHARE_MIB, "budget_mib": BUDGET_MIB, **found}))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # stop without waiting for the framework's threads
    signal.pause()
