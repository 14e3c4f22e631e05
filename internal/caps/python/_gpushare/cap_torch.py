"""Limit PyTorch's caching allocator on every card, once CUDA starts."""

from __future__ import annotations

import functools
from typing import Any

from .loader import Share, warn_on_failure


def apply(cuda: Any, share: Share) -> None:
    """Patch torch.cuda."""
    set_fraction = cuda.set_per_process_memory_fraction

    def limit(device: Any) -> float:
        total: int = cuda.get_device_properties(device).total_memory
        return (share.mib << 20) / total

    def cap_every_card() -> None:
        with warn_on_failure("cap PyTorch"):
            for device in range(cuda.device_count()):
                # Setting a fraction also switches to that card; this switches back.
                with cuda.device(device):
                    own = 1.0
                    if hasattr(cuda, "get_per_process_memory_fraction"):
                        # PYTORCH_CUDA_ALLOC_CONF may have set a smaller one.
                        own = cuda.get_per_process_memory_fraction(device)
                    set_fraction(min(own, limit(device)), device)

    @functools.wraps(set_fraction)
    def set_fraction_within_share(fraction: float, device: Any = None) -> None:
        set_fraction(fraction, device)  # first, so that bad arguments raise as usual
        with warn_on_failure("cap PyTorch"):
            if fraction > limit(device):
                set_fraction(limit(device), device)

    # PyTorch runs queued calls as CUDA starts, before the first allocation.
    # Starting CUDA here would cost a context and break every later fork.
    cuda._lazy_call(cap_every_card)
    cuda.set_per_process_memory_fraction = set_fraction_within_share
    cuda.memory.set_per_process_memory_fraction = set_fraction_within_share
