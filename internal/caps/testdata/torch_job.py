"""Print the MiB that real PyTorch may allocate on each of two cards.

The CPU build lacks only torch._C's CUDA functions, so those are stood in for.
Start-up, its queue of calls, choosing a card and the fraction functions are
PyTorch's own. A card with no context is printed as None.
"""

import contextlib
import importlib
import importlib.util
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from typing import Any

TOTAL_MIB = [24564, 8192]
fractions = [1.0, 1.0]
contexts: set[int] = set()
thread = threading.local()  # CUDA's current card belongs to a thread

# Libraries probe like this long before the real import.
assert importlib.util.find_spec("torch") is not None
torch: Any = importlib.import_module("torch")


def current() -> int:
    return getattr(thread, "card", 0)


def switch_back(card: int) -> int:
    previous = current()
    if card >= 0:
        thread.card = card
    return previous


def select(card: int) -> int:
    if card >= 0:
        torch.cuda.init()
        contexts.add(card)
    return switch_back(card)


def get_fraction(card: int) -> float:
    if torch.__version__ < "2.10" or "PYTORCH_CUDA_ALLOC_CONF" in os.environ:
        select(card)
    return fractions[card]


def set_fraction(fraction: float, card: int) -> None:
    get_fraction(card)  # for the same side effects
    fractions[card] = fraction


def stand_in_for_cuda(cards: int = 2) -> None:
    torch._C._cuda_init = lambda: None
    torch._C._cuda_getDevice = torch._utils._get_current_device_index = current
    torch._C._cuda_setDevice = torch.cuda._exchange_device = select
    torch._C._cuda_getDeviceCount = torch.cuda.device_count = lambda: cards
    torch._C._cuda_hasPrimaryContext = contexts.__contains__
    torch._C._cuda_getMemoryFraction = get_fraction
    torch._C._cuda_setMemoryFraction = set_fraction
    torch.cuda._cudart = object()
    torch.cuda._maybe_exchange_device = switch_back
    torch.cuda._get_device_properties = lambda card: SimpleNamespace(total_memory=TOTAL_MIB[card] << 20)


def report(label: str) -> None:
    mib = [round(f * TOTAL_MIB[i]) if i in contexts else None for i, f in enumerate(fractions)]
    print(f"{label}: {mib} on {current()}", flush=True)


class Moved(Exception):
    """Ends a move where it would allocate."""


class Allocator(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Reports from inside a move to this card, as it is about to allocate."""

    def __init__(self, label: str, card: int) -> None:
        super().__init__()
        self.label, self.card = label, card

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.Tensor.to, torch.Tensor.cuda):
            return func(*args, **kwargs or {})
        switch_back(select(self.card))
        report(self.label)
        raise Moved


def allocate_natively(card: int) -> None:
    """As torch.zeros(device=card) does. Then wait for the cap."""
    switch_back(select(card))
    deadline = time.monotonic() + 60
    while fractions[card] == 1 and time.monotonic() < deadline:
        time.sleep(0.01)


def work(code: str, card: int, cards: int = 2) -> None:
    stand_in_for_cuda(cards)
    names = {**globals(), "x": torch.ones(1), "model": torch.nn.Linear(1, 1)}
    with contextlib.suppress(Moved), Allocator(code, card):
        exec(code, names)  # noqa: S102 - the test's own lines
        report(code)


def in_worker(code: str, card: int = 0, cards: int = 2, method: str = "fork") -> None:
    context: Any = multiprocessing.get_context(method)
    worker = context.Process(target=work, args=(code, card, cards))
    worker.start()
    worker.join()


def first_uses() -> None:
    print("CUDA started by import:", torch.cuda.is_initialized(), flush=True)
    in_worker("torch.cuda.get_device_properties(1)")
    in_worker("torch.cuda.set_device(1)")
    in_worker("torch.cuda.set_device('cuda:1')", method="spawn")
    in_worker("with torch.cuda.device(1): pass")
    in_worker("x.to('cuda:1')", 1)
    in_worker("x.to(1)", 1)
    in_worker("x.to(device=torch.device('cuda', 1))", 1)
    in_worker("model.to('cuda')", 0)
    in_worker("model.cuda(1)", 1)
    in_worker("model.cuda()", 0)
    in_worker("allocate_natively(1)")
    in_worker("select(0)", cards=1)


def first_tensors() -> None:
    """PyTorch's C++ starts CUDA by this call, from the job's own frame."""
    start = "torch.cuda._lazy_init()"
    in_worker(start)
    os.environ["LOCAL_RANK"] = "1"
    in_worker(start)
    del os.environ["LOCAL_RANK"]
    work(start, 0)
    subprocess.run([sys.executable, __file__, "second_tensor"], check=True)


def second_tensor() -> None:
    work("torch.cuda._lazy_init()  # in a second process", 0)


def free_memory() -> None:
    stand_in_for_cuda()
    card = SimpleNamespace(free=0, reserved=0)
    torch.cuda._cudart = SimpleNamespace(cudaMemGetInfo=lambda _: (card.free << 20, TOTAL_MIB[0] << 20))
    torch._C._cuda_memoryStats = lambda _: {"reserved_bytes": {"all": {"current": card.reserved << 20}}}
    for card.free, card.reserved in (24000, 0), (23000, 1000), (300, 1000), (9000, 6000):
        print([figure >> 20 for figure in torch.cuda.mem_get_info()])
    sys.modules["vllm"] = torch
    print("vLLM:", [figure >> 20 for figure in torch.cuda.mem_get_info(0)])


def own_fractions() -> None:
    in_worker("fractions[:] = 0.1, 0.9; torch.cuda.set_device(1); torch.cuda.set_device(0)")
    stand_in_for_cuda()
    torch.cuda.set_per_process_memory_fraction(0.1)
    torch.cuda.memory.set_per_process_memory_fraction(0.125, device="cuda:1")
    torch.cuda.set_device(1)
    torch.cuda.set_device(0)
    report("job asks for less")
    torch.cuda.set_per_process_memory_fraction(0.9, 0)
    torch.cuda.memory.set_per_process_memory_fraction(1.0, 1)
    torch.cuda.set_device(0)
    report("job asks for more")
    try:
        torch.cuda.set_per_process_memory_fraction(25.0)
    except ValueError:
        print("bad fraction: refused")


def moves_on_the_cpu() -> None:
    """Go through the parts of PyTorch that recognise Tensor.to."""

    def double(x: Any) -> Any:
        return x.to("cpu").to(torch.float64)

    x = torch.ones(1)
    print("plain:", double(x).dtype, x.to(double(x)).dtype)
    print("compiled:", torch.compile(double, backend="aot_eager", fullgraph=True)(x).dtype)
    print("traced:", torch.fx.symbolic_trace(double)(x).dtype)
    print("scripted:", torch.jit.CompilationUnit("def f(x): return x.to('cpu')\n").f(x).dtype)
    print("lazy module:", torch.nn.LazyLinear(1).to(torch.float64)(double(x)).dtype)
    try:
        x.to("cuda:1")
    except AssertionError as error:
        print("no CUDA:", error)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
