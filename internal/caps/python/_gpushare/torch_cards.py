"""Notice when PyTorch first uses a card, which it has no hook for.

A context takes hundreds of MiB. With one process a card, as under torchrun,
capping every card at the start would put every process's context on every card.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from .loader import warn_on_failure

LOOK_EVERY = 0.02  # seconds


def cap_on_first_use(torch: Any, cuda: Any, cap: Callable[[int], None], capped: set[int]) -> None:
    """Call cap, which adds to capped, when a card first becomes the current one."""
    set_device, enter = cuda.set_device, cuda.device.__enter__

    def now_current(card: int) -> None:
        if card >= 0 and card not in capped:  # a negative one selects nothing
            cap(card)

    @functools.wraps(set_device)
    def set_device_and_cap(device: Any) -> None:
        set_device(device)
        now_current(cuda.device(device).idx)

    @functools.wraps(enter)
    def enter_and_cap(self: Any) -> None:
        enter(self)
        now_current(self.idx)

    def visit(device: Any) -> None:
        selection = cuda.device(device)
        if selection.idx not in capped:
            with selection:
                pass

    def visiting_first(move: Any, default: str | None) -> Any:
        @functools.wraps(move)
        def visit_and_move(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            target = args[0] if args else kwargs.get("device")
            target = default if target is None else target
            if type(target) is int or (isinstance(target, (str, torch.device)) and str(target).startswith("cuda")):
                with contextlib.suppress(Exception):  # move raises it again
                    visit(target)
            return move(tensor, *args, **kwargs)

        return visit_and_move

    # torch.zeros(device="cuda:1") and its like name their card only in C++.
    # Wrapping them would break `with torch.device(...)`, which knows them by
    # identity, so a thread looks for the contexts that they open.
    def watch() -> None:
        with warn_on_failure("cap PyTorch"):
            cards = set(range(cuda.device_count()))
            while cards - capped:
                for card in cards - capped:
                    if torch._C._cuda_hasPrimaryContext(card):
                        visit(card)
                time.sleep(LOOK_EVERY)

    def start() -> None:
        with warn_on_failure("cap PyTorch"):
            if cuda.device_count() == 1:  # the process hid the task's other cards
                cap(0)
                return
            if started_by_a_tensor():
                for card in likely_cards(cuda.device_count()):
                    visit(card)
            threading.Thread(target=watch, name="gpushare", daemon=True).start()

    cuda._lazy_call(start)
    cuda.set_device, cuda.device.__enter__ = set_device_and_cap, enter_and_cap
    torch.Tensor.to = visiting_first(torch.Tensor.to, default=None)
    torch.Tensor.cuda = visiting_first(torch.Tensor.cuda, default="cuda")


def started_by_a_tensor() -> bool:
    """Tell whether CUDA is starting for torch.zeros or its like, which will allocate before the thread can look."""
    frame = sys._getframe()
    while frame.f_back is not None:
        starts, frame = frame.f_code.co_name == "_lazy_init", frame.f_back
        if starts:
            return not frame.f_globals.get("__name__", "").startswith(("torch.cuda", "_gpushare"))
    return False


def likely_cards(count: int) -> range:
    """Choose the cards to cap when the first tensor's card is not known.

    A rank of torchrun gets its own card. Of the processes that are no workers,
    only one at a time gets every card, so no card has more than one idle context.
    """
    rank = os.environ.get("LOCAL_RANK", "")
    if rank.isdigit():
        return range(count)[int(rank) : int(rank) + 1]
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        return range(0)
    try:
        # Each task has this folder to itself. The lock lasts as long as the process.
        fcntl.flock(os.open(os.environ["NOMAD_SECRETS_DIR"], os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (KeyError, OSError):
        return range(0)
    return range(count)
