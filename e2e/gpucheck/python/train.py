"""Train a small network until a file appears, then print when each step ended.

Usage: train.py cuda|cpu FILE

The steps are short and wait for the card, which makes them as sensitive as can be to a lock that NVML holds.
"""

import os
import sys
import time

import torch

device = sys.argv[1] if torch.version.cuda else "cpu"
width = 2048 if device == "cuda" else 64
model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, 1)).to(device)
batch = torch.randn(width, width, device=device)


def step() -> int:
    model.zero_grad()
    loss = (model(batch) - 1).square().mean()
    loss.backward()
    with torch.no_grad():
        for weights in model.parameters():
            weights -= 1e-4 * weights.grad
    loss.item()
    return time.time_ns()


# The card's clocks take a moment to rise.
warm = step() + (3_000_000_000 if device == "cuda" else 0)
while step() < warm:
    pass
print("device", device)

ends = [step()]
while not os.path.exists(sys.argv[2]):
    ends.append(step())
sys.stdout.write("".join(f"step {end}\n" for end in ends))
print("steps", len(ends))
