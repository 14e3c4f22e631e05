"""Limit PyTorch's caching allocator on each card that the process uses."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from .loader import Share, warn_on_failure


def apply(cuda: Any, share: Share) -> None:
    """Patch torch.cuda."""
    torch = sys.modules["torch"]
    set_fraction = cuda.set_per_process_memory_fraction
    capped: set[int] = set()

    def limit(device: Any) -> float:
        total: int = cuda.get_device_properties(device).total_memory
        return (share.mib << 20) / total

    def cap(card: int) -> None:
        with warn_on_failure("cap PyTorch"):
            own = 1.0
            if hasattr(cuda, "get_per_process_memory_fraction"):
                # PYTORCH_CUDA_ALLOC_CONF may have set a smaller one.
                own = cuda.get_per_process_memory_fraction(card)
            set_fraction(min(own, limit(card)), card)
        capped.add(card)

    def cap_every_card() -> None:
        with warn_on_failure("cap PyTorch"):
            for card in range(cuda.device_count()):
                cap(card)

    @functools.wraps(set_fraction)
    def set_fraction_within_share(fraction: float, device: Any = None) -> None:
        set_fraction(fraction, device)  # first, so that bad arguments raise as usual
        with warn_on_failure("cap PyTorch"):
            capped.add(cuda.device(device).idx)
            if fraction > limit(device):
                set_fraction(limit(device), device)

    cuda.set_per_process_memory_fraction = set_fraction_within_share
    cuda.memory.set_per_process_memory_fraction = set_fraction_within_share
    with warn_on_failure("cap the free memory that PyTorch reports"):
        report_budget_as_free(cuda, share)
    if len(share.cards) > 1 and capping_opens_a_context(torch):
        from .torch_cards import cap_on_first_use

        cap_on_first_use(torch, cuda, cap, capped)
    else:
        # PyTorch runs queued calls as CUDA starts, before the first allocation.
        # Starting CUDA here would break every later fork.
        cuda._lazy_call(cap_every_card)


def report_budget_as_free(cuda: Any, share: Share) -> None:
    """Make mem_get_info offer no more than the cap allows. accelerate's device_map="auto" goes by it.

    The total stays the card's, since GPUSHARE_FRAMEWORK_FRACTION is a part of that.
    """
    mem_get_info = cuda.mem_get_info

    @functools.wraps(mem_get_info)
    def mem_get_info_within_share(device: Any = None) -> tuple[int, int]:
        free, total = mem_get_info(device)
        # These two are given that fraction, and would count the share twice.
        if "vllm" not in sys.modules and "sglang" not in sys.modules:
            # The card has a context by now. Selecting it sets a cap that waited for one.
            with warn_on_failure("cap the free memory that PyTorch reports"), cuda.device(device):
                free = min(free, max(0, (share.mib << 20) - cuda.memory_reserved(device)))
        return free, total

    cuda.mem_get_info = cuda.memory.mem_get_info = mem_get_info_within_share


def capping_opens_a_context(torch: Any) -> bool:
    """Before 2.10, and in the asynchronous allocator, it calls cudaMemGetInfo."""
    version = [int(number) for number in torch.__version__.split(".")[:2]]
    names = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
    settings = "".join(os.environ.get(name, "") for name in names)
    return version < [2, 10] or "cudaMallocAsync" in settings
