"""Loads a model of 13 layers of 256 MiB with device_map="auto". What does not fit the card stays in RAM."""

import json
import os
import struct

import accelerate
import torch
from steps import MIB, wait_for

LAYERS, WIDTH, LAYER_BYTES = 13, 8192, 256 * MIB
CHECKPOINT = "/local/model.safetensors"

# The weights are a hole in the file, which takes no disk and is mapped, not read.
header = json.dumps(
    {
        "__metadata__": {"format": "pt"},
        **{
            f"{i}.weight": {
                "dtype": "F32",
                "shape": [WIDTH, WIDTH],
                "data_offsets": [i * LAYER_BYTES, (i + 1) * LAYER_BYTES],
            }
            for i in range(LAYERS)
        },
    }
).encode()
header += b" " * (-len(header) % 8)
with open(CHECKPOINT, "wb") as file:
    file.write(struct.pack("<Q", len(header)) + header)
    file.truncate(file.tell() + LAYERS * LAYER_BYTES)

with accelerate.init_empty_weights():
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False, device="meta") for _ in range(LAYERS)))
model = accelerate.load_checkpoint_and_dispatch(model, CHECKPOINT, device_map="auto")
print("chose", sum(layer.weight.is_cuda for layer in model), "of", LAYERS, "layers")
wait_for(os.environ["DONE"])
