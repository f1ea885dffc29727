"""Runs a notebook's cells in this process, and stores their outputs if asked. Needs no Jupyter.

    python -m scripts.run_notebook IN.ipynb [OUT.ipynb]

It keeps printed text, the value of a cell's last expression, what `display` is given, and matplotlib's figures.
IPython's magics are not understood. A cell that raises ends the run, and nothing is written.
"""

import argparse
import ast
import base64
import io
import json
import linecache
import os
import sys
import traceback
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

_FORMS = {"_repr_html_": "text/html", "_repr_markdown_": "text/markdown", "_repr_svg_": "image/svg+xml"}


class Outputs:
    """What one cell has shown, in the notebook format."""

    def __init__(self) -> None:
        self.items: list[dict[str, Any]] = []

    def write(self, stream: str, text: str) -> None:
        if not self.items or self.items[-1].get("name") != stream:
            self.items.append({"name": stream, "output_type": "stream", "text": []})
        lines = self.items[-1]["text"]
        open_line = lines.pop() if lines and not lines[-1].endswith("\n") else ""
        *ended, last = (open_line + text).split("\n")
        lines += [_redrawn(line).rstrip("\r") + "\n" for line in ended]
        lines += [_redrawn(last)] if last else []

    def show(self, value: Any, execution_count: int | None = None) -> None:
        texts = {"text/plain": repr(value)}
        for method, kind in _FORMS.items():
            if hasattr(type(value), method) and (text := getattr(value, method)()) is not None:
                texts[kind] = text
        data: dict[str, Any] = {kind: text.splitlines(keepends=True) for kind, text in texts.items()}
        if hasattr(value, "savefig"):
            image = io.BytesIO()
            value.savefig(image, format="png", bbox_inches="tight")
            data["image/png"] = base64.b64encode(image.getvalue()).decode()
        item = {"data": data, "metadata": {}, "output_type": "display_data"}
        result = {"output_type": "execute_result", "execution_count": execution_count}
        self.items.append(item | result if execution_count else item)

    def show_figures(self) -> None:
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            for number in pyplot.get_fignums():
                self.show(pyplot.figure(number))
            pyplot.close("all")


def _redrawn(line: str) -> str:
    """What is left of a line that a progress bar has drawn again and again."""
    return line[line.rstrip("\r").rfind("\r") + 1 :]


class _Stream(io.TextIOBase):
    def __init__(self, name: str, outputs: Outputs) -> None:
        self._name, self._outputs = name, outputs

    def write(self, text: str) -> int:
        if text:
            self._outputs.write(self._name, text)
        return len(text)


def _run_cell(source: str, count: int, namespace: dict[str, Any], outputs: Outputs) -> None:
    name = f"<cell {count}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # for tracebacks
    tree = ast.parse(source, name)
    last = tree.body[-1] if tree.body and not source.rstrip().endswith(";") else None
    if isinstance(last, ast.Expr):
        tree.body.pop()
    exec(compile(tree, name, "exec"), namespace)
    if isinstance(last, ast.Expr):
        value = eval(compile(ast.Expression(last.value), name, "eval"), namespace)
        if value is not None:
            outputs.show(value, count)
    outputs.show_figures()


def run(notebook: dict[str, Any]) -> None:
    """Replaces the outputs of its code cells."""
    os.environ["MPLBACKEND"] = "Agg"
    warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
    outputs = Outputs()
    namespace = {"__name__": "__main__", "display": outputs.show}
    for count, cell in enumerate((cell for cell in notebook["cells"] if cell["cell_type"] == "code"), 1):
        outputs.items = []
        try:
            with redirect_stdout(_Stream("stdout", outputs)), redirect_stderr(_Stream("stderr", outputs)):
                _run_cell("".join(cell["source"]), count, namespace, outputs)
        finally:
            for item in outputs.items:
                print("".join(item["text"] if "text" in item else item["data"]["text/plain"]).rstrip("\n"), flush=True)
        cell.update(execution_count=count, outputs=outputs.items)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("notebook", type=Path)
    parser.add_argument("executed", type=Path, nargs="?", help="where to write it with its new outputs")
    arguments = parser.parse_args()
    notebook = json.loads(arguments.notebook.read_text(encoding="utf-8"))
    try:
        run(notebook)
    except Exception:
        raise SystemExit(traceback.format_exc()) from None  # the interpreter's own would lack the cells' lines
    if arguments.executed:
        text = json.dumps(notebook, indent=1, sort_keys=True, ensure_ascii=False)  # as Jupyter writes it
        arguments.executed.write_text(text + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
