"""Cap each GPU framework at the moment it is imported, and do nothing before.

Every Python in the task compiles this file, so it is short and imports nothing
that start-up has not loaded. The caps themselves are in the modules beside it.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # importing typing would cost more than all the rest
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# Inner modules, so that a probe such as find_spec("torch") never meets the hook.
CAPS = {
    "torch.cuda": "cap_torch",
    "catboost.core": "cap_catboost",
    "jaxlib.xla_client": "cap_jax",
    "tensorflow.python.eager.context": "cap_tensorflow",
}


class Finder:
    """Stays for good: finding a module does not mean that it will be run."""

    def __init__(self, mib: int, fraction: float, cards: list[str]) -> None:
        self.share = (mib, fraction, cards)

    def find_spec(
        self,
        name: str,
        path: Sequence[str] | None = None,
        target: ModuleType | None = None,
    ) -> ModuleSpec | None:
        if name not in CAPS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                from .loader import Share, cap_after_loading

                cap_after_loading(spec, CAPS[name], Share(*self.share))
                return spec
        return None


def install() -> None:
    """Read the share now, before the job's code can change its environment."""
    mib = int(os.environ["GPUSHARE_CAP_MIB"])
    fraction = float(os.environ["GPUSHARE_FRAMEWORK_FRACTION"])
    cards = os.environ["GPUSHARE_CARDS"].split(",")
    sys.meta_path.insert(0, Finder(mib, fraction, cards))
