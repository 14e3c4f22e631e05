"""Print the MiB that real PyTorch may allocate on each of two cards.

The CPU build lacks only torch._C's CUDA functions, so those are stood in for.
Start-up, its queue of calls and the fraction functions are PyTorch's own.
"""

import importlib
import importlib.util
import multiprocessing
from types import SimpleNamespace
from typing import Any

TOTAL_MIB = [24564, 8192]
card = SimpleNamespace(current=0, fractions=[1.0, 1.0])

# Libraries probe like this long before the real import.
assert importlib.util.find_spec("torch") is not None
torch: Any = importlib.import_module("torch")


def select(device: int) -> int:
    previous: int = card.current
    card.current = device
    return previous


def set_fraction(fraction: float, device: int) -> None:
    select(device)  # as the real one does
    card.fractions[device] = fraction


def start_cuda() -> None:
    torch._C._cuda_init = lambda: None
    torch._C._cuda_getDevice = lambda: card.current
    torch._C._cuda_getDeviceCount = torch.cuda.device_count = lambda: len(TOTAL_MIB)
    torch._C._cuda_getMemoryFraction = lambda device: card.fractions[device]
    torch._C._cuda_setMemoryFraction = set_fraction
    torch.cuda._cudart = object()
    torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = select
    torch.cuda._get_device_properties = lambda device: SimpleNamespace(total_memory=TOTAL_MIB[device] << 20)
    torch._utils._get_current_device_index = lambda: card.current
    torch.cuda.init()


def report(label: str) -> None:
    mib = [round(f * TOTAL_MIB[i]) for i, f in enumerate(card.fractions)]
    print(f"{label}: {mib}", flush=True)


def work(label: str, fractions: list[float]) -> None:
    card.fractions = fractions
    start_cuda()
    report(label)


def in_worker(method: str, label: str, fractions: list[float]) -> None:
    context: Any = multiprocessing.get_context(method)
    worker = context.Process(target=work, args=(label, fractions))
    worker.start()
    worker.join()


if __name__ == "__main__":
    print("CUDA started by import:", torch.cuda.is_initialized(), flush=True)
    in_worker("fork", "forked worker", [1.0, 1.0])
    in_worker("spawn", "spawned worker", [1.0, 1.0])
    in_worker("fork", "smaller from the allocator's settings", [0.1, 0.9])
    work("main process", [1.0, 1.0])
    print("current card:", torch.cuda.current_device())

    torch.cuda.set_per_process_memory_fraction(0.1)
    torch.cuda.memory.set_per_process_memory_fraction(0.125, device="cuda:1")
    report("job asks for less")
    torch.cuda.set_per_process_memory_fraction(0.9, 0)
    torch.cuda.memory.set_per_process_memory_fraction(1.0, 1)
    report("job asks for more")
    try:
        torch.cuda.set_per_process_memory_fraction(25.0)
    except ValueError:
        print("bad fraction: refused")
