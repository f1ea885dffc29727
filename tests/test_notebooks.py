"""Every notebook runs on the CPU, where it chooses a small size, and the script that runs them keeps what they show."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import run_notebook

ROOT = Path(__file__).parent.parent
NOTEBOOKS = pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)


def code_cells(path):
    return [cell for cell in json.loads(path.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]


def execute(source, target):
    return subprocess.run(
        [sys.executable, "-m", "scripts.run_notebook", source, target],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )


def notebook_of(*sources):
    return {"cells": [{"cell_type": "code", "source": source, "outputs": []} for source in sources]}


@NOTEBOOKS
def test_runs_on_the_cpu(notebook, tmp_path):
    if any("matplotlib" in line for cell in code_cells(notebook) for line in cell["source"]):
        pytest.importorskip("matplotlib")
    result = execute(notebook, tmp_path / "out.ipynb")
    assert result.returncode == 0, result.stdout + result.stderr
    warnings = [out for cell in code_cells(tmp_path / "out.ipynb") for out in cell["outputs"] if "Warning" in str(out)]
    assert not [out for out in warnings if out.get("name") == "stderr"]


@NOTEBOOKS
def test_is_stored_as_run_from_top_to_bottom(notebook):
    cells = code_cells(notebook)
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    kinds = {output["output_type"] for cell in cells for output in cell["outputs"]}
    assert kinds
    assert "error" not in kinds


def test_outputs_are_kept_in_order(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "Agg")
    notebook = notebook_of(
        "class Dot:\n    _repr_svg_ = lambda self: '<svg/>'\n    __repr__ = lambda self: 'dot'",
        "for i in range(3): print(f'\\r{i}', end='')\nprint('\\nend')\ndisplay(Dot())\n6 * 7",
        "6 * 7;",
    )
    run_notebook.run(notebook)
    nothing, (printed, shown, value), silenced = (cell["outputs"] for cell in notebook["cells"])
    assert nothing == silenced == []
    assert printed == {"name": "stdout", "output_type": "stream", "text": ["2\n", "end\n"]}
    assert shown["data"] == {"text/plain": ["dot"], "image/svg+xml": ["<svg/>"]}
    assert (value["output_type"], value["execution_count"]) == ("execute_result", 2)
    assert value["data"] == {"text/plain": ["42"]}


def test_a_cell_that_raises_fails_the_run_and_nothing_is_written(tmp_path):
    (tmp_path / "in.ipynb").write_text(json.dumps(notebook_of("x = 0", "1 / x")))
    result = execute(tmp_path / "in.ipynb", tmp_path / "out.ipynb")
    assert result.returncode == 1
    assert all(word in result.stderr for word in ("<cell 2>", "1 / x", "ZeroDivisionError"))
    assert not (tmp_path / "out.ipynb").exists()
