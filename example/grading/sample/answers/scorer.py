"""The sample's scorer. Replace it with your own, which must have this one function."""

import csv
import io
from pathlib import Path


def score(predictions: str, answers: Path) -> float:
    """The share of labels that are right. A ValueError's text is the reason in the table.

    `predictions` is the text of a submission's predictions.csv: parse it, and never run or unpickle it.
    """
    with (answers / "labels.csv").open(newline="", encoding="utf-8") as file:
        truth = {row["id"]: row["label"] for row in csv.DictReader(file)}
    guesses = {}
    try:
        rows = csv.DictReader(io.StringIO(predictions, newline=""))
        if not {"id", "label"} <= set(rows.fieldnames or ()):
            raise ValueError("the first line must be id,label.")
        for row in rows:
            if row["id"] not in truth or row["id"] in guesses:
                raise ValueError(f"line {rows.line_num} repeats an id, or has one that test.csv lacks.")
            guesses[row["id"]] = row["label"]
    except csv.Error as error:
        raise ValueError(f"not CSV: {error}.") from error
    if len(guesses) < len(truth):
        raise ValueError(f"they have {len(guesses)} of test.csv's {len(truth)} ids.")
    right = [key for key, label in truth.items() if guesses[key] == label]
    return len(right) / len(truth)
