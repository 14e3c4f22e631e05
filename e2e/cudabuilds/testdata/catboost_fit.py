"""Fits with CatBoost's defaults, which take 95% of what is free in one block."""

import catboost
import numpy

rows = numpy.arange(300.0).reshape(100, 3)
try:
    catboost.CatBoostRegressor(task_type="GPU", iterations=1, allow_writing_files=False).fit(rows, rows[:, 0])
except catboost.CatBoostError as error:
    # Kernels do nothing, so a fit that has its memory ends when it finds no split.
    if "best split" not in str(error):
        raise
print("chose a block, and began a tree")
