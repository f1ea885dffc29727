"""Runs benchmarks, and writes their tables into docs/performance.md and their ratios into the README and its chart.

python -m benchmarks                           # all of them
python -m benchmarks attention 'gemm*'         # by name or pattern; the other tables stay as they are
python -m benchmarks decode --out FOLDER       # writes those files and tables.md there instead
python -m benchmarks --apply FOLDER/tables.md  # puts saved tables into the page, and needs no GPU

A benchmark that fails, or lacks a peer, leaves its table as it was. The others still run, and then the command fails.
"""

import argparse
import fnmatch
import importlib.util
import shlex
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import headlines, page
from benchmarks.catalog import BENCHMARKS, FIGURES, WHEELS, Benchmark

ROOT = Path(__file__).resolve().parent.parent
DOCS = ROOT / "docs"
PAGE, CHART, README, SAVED = "performance.md", "ratios.svg", "README.md", "tables.md"


class BenchmarkError(Exception):
    pass


def chosen(patterns: Sequence[str]) -> list[str]:
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(BENCHMARKS, pattern)]:
        raise ValueError(f"no benchmark is named {', '.join(unknown)}; --list shows the names")
    return list(dict.fromkeys(name for pattern in patterns or ["*"] for name in fnmatch.filter(BENCHMARKS, pattern)))


def run(benchmark: Benchmark, out: Path | None) -> str:
    """What it printed. Each has a process of its own, so none inherits another's memory or its CUDA error."""
    if missing := [WHEELS.get(name, name) for name in benchmark.needs if not importlib.util.find_spec(name)]:
        raise BenchmarkError(f"a peer is missing: pip install {' '.join(missing)}")
    meanings = {"python": sys.executable} | {f"docs/{name}": str((out or DOCS).resolve() / name) for name in FIGURES}
    command = [meanings.get(word, word) for word in shlex.split(benchmark.command)]
    output = ""
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, encoding="utf-8") as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            output += line
    if process.returncode:
        raise BenchmarkError(f"`{benchmark.command}` ended with status {process.returncode}; its error is above")
    if len(page.rows(output)) < 2:
        raise BenchmarkError(f"`{benchmark.command}` printed no table")
    return output.strip()


def write(tables: Mapping[str, str], out: Path | None) -> None:
    """A folder gathers the tables of all the runs that name it."""
    if out and (out / SAVED).exists():
        tables = {**page.regions((out / SAVED).read_text("utf-8")), **tables}
    text = page.with_regions((DOCS / PAGE).read_text("utf-8"), tables)
    summary = {"summary": headlines.summary(page.regions(text))}
    readme = page.with_regions((DOCS.parent / README).read_text("utf-8"), summary)
    if out:
        out.mkdir(parents=True, exist_ok=True)
        (out / SAVED).write_text("".join(f"{page.marked(*each)}\n" for each in tables.items()), "utf-8")
    ((out or DOCS) / PAGE).write_text(text, "utf-8")
    ((out or DOCS.parent) / README).write_text(readme, "utf-8")


def draw(folder: Path) -> None:
    from benchmarks import chart  # here, so that a machine with no matplotlib still saves its tables

    chart.draw(page.regions((folder / PAGE).read_text("utf-8")), folder / CHART)


def measure(names: Sequence[str], out: Path | None) -> None:
    """Each table is written at once, so a run that is cut short keeps those that it has."""
    page.with_regions((DOCS / PAGE).read_text("utf-8"), dict.fromkeys(names, ""))  # fails now if one has no region
    (out or DOCS).mkdir(parents=True, exist_ok=True)
    failures = []
    for name in names:
        print(f"== {name}: {BENCHMARKS[name].command}", flush=True)
        start = time.monotonic()
        try:
            write({name: run(BENCHMARKS[name], out)}, out)
        except (BenchmarkError, OSError, ValueError) as error:
            failures.append(f"{name}: {error}")
            print(f"== FAILED {failures[-1]}", flush=True)
        else:
            print(f"== {name} took {time.monotonic() - start:.0f} s", flush=True)
    if len(failures) < len(names):
        draw(out or DOCS)
    if failures:
        raise SystemExit("\n  ".join(["These failed, so their tables are as they were:", *failures]))


def apply(files: Sequence[Path], out: Path | None) -> None:
    tables: dict[str, str] = {}
    for file in files:
        if file.name == PAGE:
            raise ValueError(f"{file} has old tables as well as new ones; apply the {SAVED} beside it")
        if not (found := page.regions(file.read_text("utf-8"))):
            raise ValueError(f"{file} has no tables")
        tables |= found
    write(tables, out)
    for figure in (file.with_name(name) for file in files for name in FIGURES):
        if figure.exists():
            ((out or DOCS) / figure.name).write_bytes(figure.read_bytes())
    draw(out or DOCS)
    print(f"Applied {', '.join(tables)}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--out", type=Path, metavar="FOLDER", help="write there, and not into the checkout")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--apply", type=Path, nargs="+", metavar="FILE", help=f"each a {SAVED} that --out saved")
    instead.add_argument("--list", action="store_true", help="show each name's command and peers")
    asked = parser.parse_args(arguments)
    if asked.apply and asked.names:
        parser.error("--apply takes every table in its files, and so no names")
    try:
        if asked.apply:
            apply(asked.apply, asked.out)
        elif asked.list:
            for name in chosen(asked.names):
                wheels = ", ".join(WHEELS.get(each, each) for each in BENCHMARKS[name].needs)
                print(f"{name:30} {BENCHMARKS[name].command}" + f"  # {wheels}" * bool(wheels))
        else:
            measure(chosen(asked.names), asked.out)
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
