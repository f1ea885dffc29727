"""The extras bring what the examples of the README, the docs and the notebooks need."""

import configparser
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# What CuPy needs beyond its own wheel, as extras of cuda-toolkit.
CUPY_LIBRARIES = {"random": "curand", "linalg": "cusolver", "fft": "cufft"}


def extras():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    return dict(config["options.extras_require"]) | {"": config["options"]["install_requires"]}


def examples():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        yield from re.findall(r"```py\w+\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for notebook in ROOT.glob("notebooks/*.ipynb"):
        cells = json.loads(notebook.read_text(encoding="utf-8"))["cells"]
        yield from ("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def toolkit_parts(extra):
    return set(re.search(r"cuda-toolkit\[(.*?)\]", extras()[extra])[1].split(","))


def test_every_package_that_an_example_imports_is_declared():
    imported = re.findall(r"^(?:>>> | *)(?:import|from) (\w+)", "\n".join(examples()), re.MULTILINE)
    for_users = "\n".join(text for name, text in extras().items() if name != "test")
    needed = set(imported) - set(sys.stdlib_module_names)
    assert {"cupy", "transformers", "matplotlib"} <= needed <= set(re.findall(r"^\w+", for_users, re.MULTILINE))


@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_every_cuda_library_that_an_example_calls_is_declared(extra):
    used = set(re.findall(r"\b(?:cp|cupy)\.(\w+)\.", "\n".join(examples()))) & set(CUPY_LIBRARIES)
    assert {"curand"} <= {CUPY_LIBRARIES[name] for name in used} <= toolkit_parts(extra)


@pytest.mark.gpu
def test_the_example_in_the_readme_loads_only_declared_cuda_libraries():
    program = next(examples()) + "print(open('/proc/self/maps').read())"
    maps = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    loaded = set(re.findall(r"/lib(cudart|cublas|curand|cusolver|cusparse|cufft|cudnn|nccl|nvrtc)\w*\.so", maps))
    assert {"nvrtc", "curand"} <= loaded <= toolkit_parts("cuda13")
