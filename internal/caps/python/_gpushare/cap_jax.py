"""Keep JAX within the share when the job's code sets a fraction in os.environ."""

from __future__ import annotations

import functools
import os
from typing import Any

from .loader import Share, warn_on_failure

# JAX raises if both are set, and the task starts with the old one.
OLD_NAME, NEW_NAME = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"


def apply(xla_client: Any, share: Share) -> None:
    """Patch jaxlib.xla_client."""
    read_options = getattr(xla_client, "generate_pjrt_gpu_plugin_options", None)
    if read_options is None:  # older than the CUDA plugin; the variable still holds
        return

    @functools.wraps(read_options)
    def read_options_within_share(*args: Any, **kwargs: Any) -> Any:
        with warn_on_failure("cap JAX"):
            own = [float(os.environ.get(name) or 1) for name in (OLD_NAME, NEW_NAME)]
            os.environ[OLD_NAME] = str(min(share.fraction, *own))
            os.environ.pop(NEW_NAME, None)
        return read_options(*args, **kwargs)

    xla_client.generate_pjrt_gpu_plugin_options = read_options_within_share
