"""Print messages as Python's rich does into a pipe.

Reads a JSON list of messages, and writes a list of renderings for each. A
prefix of growing length moves the wraps through the message.
"""

import importlib
import io
import json
import logging
import sys
from collections.abc import Callable
from typing import Any


def rich(module: str) -> Any:
    return importlib.import_module(f"rich.{module}")


def log(console: Any, message: str, file: str = "train.py", error: bool = False, **options: bool) -> None:
    info = (RuntimeError, RuntimeError(message), None) if error else None
    record = logging.LogRecord("job", logging.ERROR, f"/app/{file}", 1234, "failed" if error else message, None, info)
    rich("logging").RichHandler(console=console, rich_tracebacks=True, **options).emit(record)


def traceback(console: Any, message: str) -> None:
    console.print(rich("traceback").Traceback.from_exception(RuntimeError, RuntimeError(message), None))


STYLES: list[Callable[[Any, str], None]] = [
    log,
    lambda console, message: log(console, message, file="gpu_model_runner.py"),
    lambda console, message: log(console, message, show_time=False, show_path=False),
    lambda console, message: log(console, message, error=True),
    traceback,
    lambda console, message: console.print(rich("panel").Panel(rich("text").Text(message), title="Error")),
]


def render(style: Callable[[Any, str], None], message: str, coloured: bool) -> str:
    output = io.StringIO()
    style(rich("console").Console(file=output, width=80, force_terminal=coloured, _environ={}), message)
    return output.getvalue()


def renderings(message: str, prefixes: range) -> list[str]:
    return [render(style, f"{('step ' * 16)[:n]}: {message}", n % 3 == 0) for style in STYLES for n in prefixes]


if __name__ == "__main__":
    json.dump([renderings(message, range(0, 80, int(sys.argv[1]))) for message in json.load(sys.stdin)], sys.stdout)
