"""Train under the limiter, fill the share twice over, and report when it is full.

Usage: train_limited.py cuda|cpu SIGNAL default|expandable-segments|graphs|async-graphs
"""

from __future__ import annotations

import os
import sys
from typing import Callable

MODE = sys.argv[3]
ALLOCATORS = {"expandable-segments": "expandable_segments:True", "async-graphs": "backend:cudaMallocAsync"}
# PyTorch reads this as it loads.
if MODE in ALLOCATORS:
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = ALLOCATORS[MODE]

import torch  # noqa: E402
from train_to_cap import DEVICE, MIB, Network, report, top_up, train  # noqa: E402


def captured_work() -> Callable[[], None]:
    """Capture work that allocates, and return a function that replays it and checks its result."""
    source = torch.ones(64 * MIB // 4, device=DEVICE)
    result = torch.zeros(1, device=DEVICE)

    def work() -> None:
        result.add_((source * 2).max())

    replay = work
    if DEVICE == "cuda":
        work()  # loads the kernels, which a capture may not do
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        replay = graph.replay

    def checked() -> None:
        before = result.item()
        replay()
        assert result.item() == before + 2, "the graph's replay gave a wrong result"

    return checked


def main() -> None:
    network = Network().to(DEVICE)
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4)
    train(network, optimizer)
    replay = captured_work() if MODE.endswith("graphs") else lambda: None
    replay()

    ballast: list[torch.Tensor] = []
    top_up(ballast)
    first = sum(block.numel() for block in ballast)
    ballast.clear()
    torch.cuda.empty_cache()
    refusal = top_up(ballast)
    second = sum(block.numel() for block in ballast)
    assert second >= first - 256 * MIB, f"{first // MIB} MiB were given back, but only {second // MIB} came again"
    replay()
    report("full", refusal)

    ballast.clear()
    train(network, optimizer)


if __name__ == "__main__":
    main()
