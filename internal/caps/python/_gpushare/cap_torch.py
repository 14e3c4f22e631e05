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
    if len(share.cards) > 1 and capping_opens_a_context(torch):
        from .torch_cards import cap_on_first_use

        cap_on_first_use(torch, cuda, cap, capped)
    else:
        # PyTorch runs queued calls as CUDA starts, before the first allocation.
        # Starting CUDA here would break every later fork.
        cuda._lazy_call(cap_every_card)


def capping_opens_a_context(torch: Any) -> bool:
    """Before 2.10, and in the asynchronous allocator, it calls cudaMemGetInfo."""
    version = [int(number) for number in torch.__version__.split(".")[:2]]
    names = "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"
    settings = "".join(os.environ.get(name, "") for name in names)
    return version < [2, 10] or "cudaMallocAsync" in settings
