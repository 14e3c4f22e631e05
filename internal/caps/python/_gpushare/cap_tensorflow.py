"""Limit TensorFlow's allocator in the configuration that its runtime starts with.

Making a logical device at import would be simpler, but the job's own calls to
set_memory_growth would then raise.
"""

from __future__ import annotations

from typing import Any

from .loader import Share, warn_on_failure


def apply(context: Any, share: Share) -> None:
    """Patch tensorflow.python.eager.context."""
    build_config = context.Context.config.fget

    def config_within_share(self: Any) -> Any:
        config = build_config(self)
        with warn_on_failure("cap TensorFlow"):
            limit(config.gpu_options, share)
        return config

    context.Context.config = context.Context.config.getter(config_within_share)


def limit(options: Any, share: Share) -> None:
    # TensorFlow refuses a fraction beside logical devices.
    cards = options.experimental.virtual_devices
    if not cards:
        own = options.per_process_gpu_memory_fraction or 1.0
        options.per_process_gpu_memory_fraction = min(own, share.fraction)
    for card in cards:
        limits = card.memory_limit_mb  # one for each logical device; none means all
        asked = sum(limits)
        if not limits:
            limits.append(share.mib)
        elif asked > share.mib:
            limits[:] = [mib * share.mib // asked for mib in limits]
