"""Set CatBoost's gpu_ram_part, a part of the memory that is free at each fit."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from .loader import Share, warn_on_failure

DEFAULT_PART = 0.95  # CatBoost's own; the rest is for its kernels


def apply(core: Any, share: Share) -> None:
    """Patch catboost.core.

    Only the copy of the parameters that goes to training changes. get_params()
    stays the job's, so a refit or a clone does not inherit a stale part.
    """
    prepare, cross_validate = core.CatBoost._prepare_train_params, core._cv

    # Behind fit, train, grid_search, randomized_search and select_features.
    @functools.wraps(prepare)
    def prepare_within_share(*args: Any, **kwargs: Any) -> Any:
        prepared = prepare(*args, **kwargs)
        with warn_on_failure("cap CatBoost"):
            prepared["params"] = within_share(prepared["params"], share)
        return prepared

    @functools.wraps(cross_validate)
    def cross_validate_within_share(params: Any, *args: Any, **kwargs: Any) -> Any:
        with warn_on_failure("cap CatBoost"):
            params = within_share(params, share)
        return cross_validate(params, *args, **kwargs)

    core.CatBoost._prepare_train_params = prepare_within_share
    core._cv = cross_validate_within_share


def within_share(params: dict[str, Any], share: Share) -> dict[str, Any]:
    if params.get("task_type") != "GPU":
        return params
    part = share.fraction  # never too much, but too little beside busy neighbours
    with warn_on_failure("read free memory, so CatBoost may get less than its share"):
        # One part serves all cards, and must hold on the emptiest.
        part = (share.mib << 20) / max(1, *free_bytes(share.cards))
    own = params.get("gpu_ram_part", DEFAULT_PART)
    return {**params, "gpu_ram_part": min(own, part)}


def free_bytes(cards: list[str]) -> list[int]:
    """Ask NVML, which unlike CUDA needs no context on the card."""
    nvml = ctypes.CDLL("libnvidia-ml.so.1")

    def call(function: str, *args: object) -> None:
        status = getattr(nvml, function)(*args)
        if status != 0:
            raise OSError(f"{function} returned {status}")

    def free(uuid: str) -> int:
        card = ctypes.c_void_p()
        memory = (ctypes.c_ulonglong * 3)()  # total, free, used
        call("nvmlDeviceGetHandleByUUID", uuid.encode(), ctypes.byref(card))
        call("nvmlDeviceGetMemoryInfo", card, memory)
        return int(memory[1])

    call("nvmlInit_v2")
    try:
        return [free(uuid) for uuid in cards]
    finally:
        nvml.nvmlShutdown()  # counted, so the job's own use of NVML goes on
