"""Run a cap right after its framework's module, and never let it raise."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple


class Share(NamedTuple):
    mib: int  # what a framework may allocate on each card
    fraction: float  # mib over the card's total
    cards: list[str]  # UUIDs


@contextlib.contextmanager
def warn_on_failure(what: str) -> Iterator[None]:
    """Not warnings.warn, which a job may have turned into an error."""
    try:
        yield
    except Exception as error:  # noqa: BLE001 - the task must run whatever went wrong
        with contextlib.suppress(Exception):  # stderr may be closed or None
            sys.stderr.write(f"gpushare: could not {what}: {error!r}\n")


class Loader:
    """Stands in for a module's own loader until the module is run."""

    def __init__(self, real: Any, cap: str, share: Share) -> None:
        self._real, self._cap, self._share = real, cap, share

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        # Libraries choose how to read a package's data by its loader's type.
        module.__loader__ = self._real
        if module.__spec__ is not None:
            module.__spec__.loader = self._real
        self._real.exec_module(module)
        with warn_on_failure(f"cap {module.__name__}"):
            cap = importlib.import_module(f"{__package__}.{self._cap}")
            cap.apply(module, self._share)


def cap_after_loading(spec: ModuleSpec, cap: str, share: Share) -> None:
    if hasattr(spec.loader, "exec_module"):
        spec.loader = Loader(spec.loader, cap, share)  # type: ignore[assignment]
