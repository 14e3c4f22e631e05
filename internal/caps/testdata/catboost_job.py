"""Print the MiB that real CatBoost would take on a card, for each way to train.

The parameters are read where Python hands them to CatBoost's C++, and training
then goes on with the CPU.
"""

import importlib
import os
from typing import Any

catboost: Any = importlib.import_module("catboost")
native: Any = importlib.import_module("catboost._catboost")
X, Y = [[i, i % 3] for i in range(30)], [i % 2 for i in range(30)]
SMALL = {"iterations": 1, "verbose": False, "allow_writing_files": False}
GPU = {**SMALL, "task_type": "GPU", "loss_function": "Logloss"}
parts: list[float] = []


def on_cpu(params: dict[str, Any]) -> dict[str, Any]:
    params = dict(params)
    if params.pop("task_type", None) == "GPU":
        parts.append(params.pop("gpu_ram_part", 0.95))
    return params


class Model(native._CatBoost):  # type: ignore[misc]
    def _train(self, train: Any, test: Any, params: Any, *rest: Any) -> Any:
        return super()._train(train, test, on_cpu(params), *rest)

    def _tune_hyperparams(self, grid: Any, pool: Any, params: Any, *rest: Any) -> Any:
        return super()._tune_hyperparams(grid, pool, on_cpu(params), *rest)


def set_free(*mib: int) -> None:
    os.environ["GPU-a"], os.environ["GPU-b"] = map(str, mib)


def report(label: str) -> None:
    free = max(int(os.environ["GPU-a"]), int(os.environ["GPU-b"]))
    print(f"{label}: {[round(part * free) for part in parts]}")
    parts.clear()


catboost.core._CatBoost = Model
model = catboost.CatBoostClassifier(**GPU)

set_free(24564, 24564)
model.fit(X, Y)
print(f"part of an idle card: {parts[0]:.3f}")
report("idle card")
set_free(7000, 7000)
model.fit(X, Y)
report("refit beside busy neighbours")
print("job's parameters changed:", model.get_params() != GPU)

set_free(7000, 20000)
catboost.train(catboost.Pool(X, Y), GPU)
report("emptier of two cards")
catboost.CatBoostClassifier(**GPU, gpu_ram_part=0.1).fit(X, Y)
report("job asks for less")
catboost.CatBoostClassifier(**GPU, gpu_ram_part=0.9).fit(X, Y)
report("job asks for more")

search = catboost.CatBoostClassifier(**GPU, logging_level=None)
with open(os.devnull, "w") as quiet:
    search.grid_search({"depth": [2]}, X, Y, refit=False, log_cout=quiet)
report("grid search")

# cv's native half is a function, which the cap holds in a closure.
for cell in catboost.core._cv.__closure__:
    if cell.cell_contents is native._cv:
        cell.cell_contents = lambda params, *rest: on_cpu(params)
catboost.cv(catboost.Pool(X, Y), GPU)
report("cross-validation")

set_free(1000, 1000)
model.fit(X, Y)
report("less free than the share")

cpu_model = catboost.CatBoostClassifier(**SMALL).fit(X, Y)
print("CPU fit predicts:", len(cpu_model.predict(X)))

del os.environ["GPU-b"]
model.fit(X, Y)
print(f"part when NVML fails: {parts[0]:.3f}")
