"""Every notebook runs on the CPU, where it chooses a small size, and the script that runs them keeps what they show."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.support import skip_outside_sample

ROOT = Path(__file__).parent.parent
NOTEBOOKS = pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)


def code_cells(path):
    return [cell for cell in json.loads(path.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]


def execute(source, target):
    pytest.importorskip("nbclient")
    pytest.importorskip("ipykernel")
    return subprocess.run(
        [sys.executable, "-m", "scripts.run_notebook", source, target],
        cwd=ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )


def write_notebook(path, *sources):
    v4 = pytest.importorskip("nbformat.v4")
    path.write_text(v4.writes(v4.new_notebook(cells=list(map(v4.new_code_cell, sources)))))
    return path


@NOTEBOOKS
def test_runs_on_the_cpu(request, notebook, tmp_path):
    skip_outside_sample(request, notebook.stem in ("operators", "training", "your_own_op"))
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


def test_a_progress_bar_is_stored_as_it_ended_and_without_timestamps(tmp_path):
    source = write_notebook(tmp_path / "in.ipynb", "for i in range(3): print(f'\\r{i}', end='', flush=True)\n6 * 7")
    assert execute(source, tmp_path / "out.ipynb").returncode == 0
    (cell,) = code_cells(tmp_path / "out.ipynb")
    printed, value = cell["outputs"]
    assert (printed["text"], value["data"], cell["metadata"]) == (["2"], {"text/plain": ["42"]}, {})


def test_a_cell_that_raises_fails_the_run_and_nothing_is_written(tmp_path):
    result = execute(write_notebook(tmp_path / "in.ipynb", "x = 0", "1 / x"), tmp_path / "out.ipynb")
    assert result.returncode == 1
    assert all(word in result.stderr for word in ("1 / x", "ZeroDivisionError"))
    assert not (tmp_path / "out.ipynb").exists()
