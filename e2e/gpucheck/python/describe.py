"""Print what a sandbox needs to run this Python, and which frameworks it has."""

import importlib.util
import json
import os
import runpy
import sys

folders = [sys.prefix, sys.base_prefix, *sys.path]
# A virtualenv's python is a chain of links, and each must be there.
program = sys.executable
while os.path.islink(program):
    program = os.path.join(os.path.dirname(program), os.readlink(program))
    folders.append(os.path.dirname(os.path.dirname(os.path.normpath(program))))
folders.append(os.path.dirname(os.path.dirname(os.path.realpath(program))))

installed = [name for name in ("torch", "jax", "cupy", "catboost") if importlib.util.find_spec(name)]
# Importing PyTorch would take seconds, and its version file needs nothing else.
torch = importlib.util.find_spec("torch")
version_file = os.path.join(os.path.dirname(torch.origin), "version.py") if torch and torch.origin else ""
has_cuda = os.path.exists(version_file) and runpy.run_path(version_file).get("cuda") is not None
found = {"executable": sys.executable, "folders": folders, "installed": installed, "torch_has_cuda": has_cuda}
print(json.dumps(found))
