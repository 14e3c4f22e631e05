"""Train a network while PyTorch's allocator is full, and report its memory at each stage.

Usage: train_to_cap.py cuda|cpu SIGNAL

After each report it stands still until the file SIGNAL.<stage> appears, so that NVML can be read.
"""

from __future__ import annotations

import json
import os
import sys
import time

import torch
from torch import nn

MIB = 1 << 20
DEVICE, SIGNAL = sys.argv[1:3]
# A task under the limiter or a hard limit has no cap, and a program outside Nomad has neither.
SHARE_MIB = int(os.environ.get("GPUSHARE_MEMORY_MIB", 0))
CAP_MIB = int(os.environ.get("GPUSHARE_CAP_MIB", 0))
BATCH, STEPS = (32, 10) if DEVICE == "cuda" else (2, 1)


class Network(nn.Module):
    """Brings in what real training does: cuDNN, cuBLAS and the attention kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 128, 8, stride=8)
        )
        self.attention = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
        self.classes = nn.Linear(128, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        return self.classes(self.attention(tokens).mean(1))


def train(network: Network, optimizer: torch.optim.Optimizer) -> None:
    for mixed_precision in [False, True] * STEPS:
        images = torch.randn(BATCH, 3, 64, 64, device=DEVICE)
        labels = torch.randint(10, (BATCH,), device=DEVICE)
        optimizer.zero_grad()
        with torch.autocast(DEVICE, enabled=mixed_precision):
            loss = nn.functional.cross_entropy(network(images), labels)
        loss.backward()
        optimizer.step()
        loss.item()


def top_up(ballast: list[torch.Tensor]) -> str:
    """Return PyTorch's refusal. Stop just past the share, so that a missing cap costs no more than that."""
    refusal = ""
    for chunk_mib in (256, 16):
        try:
            while sum(block.numel() for block in ballast) <= SHARE_MIB * MIB:
                ballast.append(torch.empty(chunk_mib * MIB, dtype=torch.uint8, device=DEVICE))
        except torch.cuda.OutOfMemoryError as error:
            refusal = str(error)
    return refusal


def report(stage: str, refusal: str = "") -> None:
    torch.cuda.synchronize()
    facts = {
        "version": torch.__version__,
        "cuda_total_mib": torch.cuda.mem_get_info()[1] // MIB,
        "share_mib": SHARE_MIB,
        "cap_mib": CAP_MIB,
        "reserved_mib": torch.cuda.memory_reserved() // MIB,
        "refusal": refusal,
        "alloc_id": os.environ.get("NOMAD_ALLOC_ID", ""),
    }
    print(stage, json.dumps(facts), flush=True)
    while not os.path.exists(f"{SIGNAL}.{stage}"):
        time.sleep(0.02)


def main() -> None:
    torch.ones(1, device=DEVICE).item()
    report("started")

    network = Network().to(DEVICE)
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4)
    train(network, optimizer)
    report("trained")

    # Fill up, give back what the steps need and as much again, train there, and fill the rest.
    needed = 2 * torch.cuda.max_memory_reserved()
    ballast: list[torch.Tensor] = []
    top_up(ballast)
    while ballast and needed > 0:
        needed -= ballast.pop().numel()
    train(network, optimizer)
    report("full", top_up(ballast))


if __name__ == "__main__":
    main()
