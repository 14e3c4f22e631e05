"""Does a little real work on the CPU in worker processes: workers.py FRAMEWORK START_METHOD..."""

from __future__ import annotations

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Callable


def all_reduce(rank: int, method: str, shared: Any) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", init_method=f"file:///tmp/{method}", rank=rank, world_size=2)
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    shared[rank] = total
    dist.destroy_process_group()


def run_torch(method: str) -> list[int]:
    import torch
    import torch.multiprocessing
    from torch.utils.data import DataLoader

    loader = DataLoader(range(100), batch_size=10, num_workers=2, multiprocessing_context=method)
    loaded = sum(int(batch.sum()) for batch in loader)
    shared = torch.zeros(2, dtype=torch.int64).share_memory_()
    torch.multiprocessing.start_processes(all_reduce, (method, shared), nprocs=2, start_method=method)
    return [loaded, *shared.tolist()]


def differentiate(x: int) -> int:
    import jax

    return int(jax.jit(jax.grad(lambda v: v**2))(float(x)))


def classify(x: int) -> int:
    import catboost

    model = catboost.CatBoostClassifier(iterations=20, thread_count=2, verbose=False, allow_writing_files=False)
    return int(model.fit([[1], [2]] * 10, [10, 20] * 10).predict([x]))


def in_workers(work: Callable[[int], int], method: str) -> list[int]:
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        return list(pool.map(work, [1, 2]))


if __name__ == "__main__":
    framework, *methods = sys.argv[1:]
    for method in methods:
        if framework == "torch":
            print(method, run_torch(method))
        else:
            print(method, in_workers({"jax": differentiate, "catboost": classify}[framework], method))
