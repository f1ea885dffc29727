"""The benchmarks' checks of their contenders, and the command that writes their tables into docs/performance.md."""

import importlib
import re
import shlex
import shutil
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import cukern as ck
from benchmarks import __main__ as command
from benchmarks import headlines, page, tables
from benchmarks.agreement import assert_agree, assert_same_noise
from benchmarks.attention_variants import T5_BUCKETS, T5_FARTHEST, t5_buckets
from benchmarks.catalog import BENCHMARKS, Benchmark
from benchmarks.failures import Failures
from cukern._cuda import runtime, timing
from tests.helpers.corruptions import assert_caught, one_tile, small_values, with_small_region, without_last
from tests.helpers.support import BF16, F32, each, normal


@each("library", ["numpy", "torch"])
@each("shape", [(1001, 333), (2, 300, 2, 64), (20001,)])
def test_a_wrong_region_is_caught_and_rounding_is_not(library, shape):
    as_array = pytest.importorskip(library).asarray
    wanted = with_small_region(normal(0, F32, shape), [max(len(shape) - 3, 0)])
    right = wanted.astype(BF16).astype(F32)

    def check(results):
        assert_agree("a and b", as_array(results[0]), as_array(wanted))

    spoiled = one_tile(right, 1.5), without_last(right), small_values(right)
    for wrong in [*spoiled, right * 1.008, np.where(right == right.max(), np.nan, right), right[None]]:
        assert_caught(check, [right], [wrong])


def test_scalars_and_tiles_of_zeros_agree():
    for x in (np.array(2, F32), np.eye(300, dtype=F32)):
        assert_agree("a and b", x * 1.001, x)


def test_dropout_of_another_rate_or_scale_is_caught_and_another_mask_is_not():
    mean = normal(0, F32, (300, 200))

    def dropped(seed, rate):
        return mean * (np.random.default_rng(seed).random(mean.shape) >= rate) / (1 - rate)

    def check(results):
        assert_same_noise("a and b", results[0], dropped(0, 0.1), mean)

    right = dropped(1, 26 / 256)
    for wrong in [mean, right * 0.95, dropped(1, 0.07), dropped(1, 0.13), np.where(mean == mean.max(), np.nan, right)]:
        assert_caught(check, [right], [wrong])


def test_a_failure_is_printed_at_once_and_fails_the_run_at_its_end(capsys):
    failures = Failures()
    with failures.caught("a good row"):
        pass
    failures.exit_if_any()
    with failures.caught("a bad row"):
        raise RuntimeError("no kernel")
    assert "RuntimeError: no kernel" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"count: a bad row$"):
        failures.exit_if_any()


def test_the_buckets_are_those_of_t5():
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("transformers.models.t5.modeling_t5").T5Attention._relative_position_bucket
    wanted = theirs(torch.arange(-299, 300), num_buckets=T5_BUCKETS, max_distance=T5_FARTHEST)
    np.testing.assert_array_equal(t5_buckets(300), wanted.numpy())


PAGE = (command.DOCS / command.PAGE).read_text("utf-8")
REGIONS = page.regions(PAGE)
README = (command.ROOT / command.README).read_text("utf-8")
# Benchmarks that another launcher starts, such as mpirun, cannot run in this process.
IN_PROCESS = [name for name, entry in BENCHMARKS.items() if re.match(r"(env \S+ )?python -m ", entry.command)]
GPU_MODULES = [
    *("cupy", "fa3_fwd_interface", "transformers", "cukern.torch"),
    *("torch", "torch.nn", "torch.nn.attention", "torch.nn.attention.flex_attention"),
]


@pytest.fixture
def mocked_gpu(monkeypatch):
    """Mocks the card, the timer and the peers. The benchmarks are imported afresh with them, and then forgotten."""
    gpu = SimpleNamespace(name="NVIDIA H200", capability=(8, 0))
    modules = {name: mock.MagicMock() for name in GPU_MODULES}
    modules["torch"].__version__, modules["torch"].backends.cudnn.version.return_value = "2.11.0+cu130", 91900
    monkeypatch.setattr(runtime, "current_gpu", lambda: gpu)
    monkeypatch.setattr(timing, "DeviceTimer", type("DeviceTimer", (), {"gpu": gpu}))
    monkeypatch.setattr(ck, "torch", modules["cukern.torch"], raising=False)
    before = dict(sys.modules)
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    yield
    for name in sys.modules.keys() - before.keys():
        if name.startswith("benchmarks."):
            del sys.modules[name]
            delattr(sys.modules["benchmarks"], name.partition(".")[2])


def module_of(name, monkeypatch):
    """The benchmark's module, ready for `main` to read its arguments."""
    module, *arguments = shlex.split(BENCHMARKS[name].command.partition("python -m ")[2])
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    return importlib.import_module(module)


def test_every_table_of_the_page_has_a_benchmark_and_names_its_card():
    assert list(REGIONS) == list(BENCHMARKS)
    assert not page.rows(page.with_regions(PAGE, dict.fromkeys(REGIONS, "")))
    assert page.with_regions(PAGE, REGIONS) == PAGE
    for name, region in REGIONS.items():
        assert "NVIDIA" in region or len(page.rows(region)) <= 1, name


def test_the_readme_has_the_figures_of_the_page():
    assert page.regions(README) == {"summary": headlines.summary(REGIONS)}, "the README's figures are generated"


@pytest.mark.usefixtures("mocked_gpu")
@each("name", IN_PROCESS)
def test_a_benchmark_has_the_columns_of_the_page(name, monkeypatch):
    class Made(BaseException):
        """Ends a benchmark once it has made its table, which it does before it measures."""

    def init(table, *columns, **options):
        real_init(table, *columns, **options)
        raise Made(table.columns)

    real_init = tables.Table.__init__
    monkeypatch.setattr(tables.Table, "__init__", init)
    with pytest.raises(Made) as made:
        module_of(name, monkeypatch).main()
    header, *rows = page.rows(REGIONS[name])
    assert made.value.args[0] == header
    assert all(len(row) == len(header) for row in rows)


@pytest.mark.usefixtures("mocked_gpu")
def test_a_benchmark_prints_its_region_whole(monkeypatch, capsys):
    attention = module_of("attention", monkeypatch)
    monkeypatch.setattr(attention, "check_agreement", lambda *_: None)
    monkeypatch.setattr(attention, "contenders", lambda shape: shape.flop / 1e12)
    monkeypatch.setattr(attention, "median_seconds", lambda work, _: {"cukern": work / 600, "cuDNN": work / 500})
    attention.main()
    printed = capsys.readouterr().out.strip()
    assert page.rows(printed)[1:] == [
        [*row[:3], "600", "", "500", "1.20"] for row in page.rows(REGIONS["attention"])[1:]
    ]
    assert printed.endswith(
        "|\n\nMeasured on NVIDIA H200, with torch 2.11 and cuDNN 9.19.\n"
        "The ratio's geometric mean is **1.20** (worst 1.20)."
    )


@pytest.mark.usefixtures("mocked_gpu")
def test_a_table_has_a_geometric_mean_for_each_group_and_refuses_a_short_row(capsys):
    table = tables.Table("Shape", "Batch", "Ratio", "Ratio", omit=["Batch"])
    table.row("a", 1, table.ratio(1, "forward"), table.ratio(0.5, "backward"))
    table.row("", 1, table.ratio(4, "forward"), table.ratio(2, "backward"))
    with pytest.raises(ValueError, match="zip"):
        table.row("c", 1, 2)
    table.finish("A note.")
    lines = capsys.readouterr().out.splitlines()
    assert lines[:4] == ["| Shape | Ratio | Ratio |", "|---|---|---|", "| a | 1.00 | 0.50 |", "| | 4.00 | 2.00 |"]
    assert lines[6].endswith("**2.00** forward (worst 1.00) and **1.00** backward (worst 0.50).")
    assert lines[7] == "A note."


@pytest.mark.usefixtures("mocked_gpu")
def test_sustained_rates_leave_out_the_start_of_each_turn(monkeypatch):
    sustained, clock = module_of("sustained", monkeypatch), SimpleNamespace(now=0.0, last=None, since=0.0)

    def call(name, seconds):
        """For its first 0.1 s, a contender runs twice as fast."""
        if clock.last != name:
            clock.last, clock.since = name, clock.now
        clock.now += seconds / (2 if clock.now - clock.since < 0.1 else 1)

    class Event:
        def record(self):
            self.time = clock.now

        def synchronize(self):
            pass

    sustained.cupy.cuda = SimpleNamespace(Event=Event, get_elapsed_time=lambda a, b: 1e3 * (b.time - a.time))
    seconds = sustained.sustained_seconds(
        {"a": lambda: call("a", 2e-3), "b": lambda: call("b", 3e-3)}, {"a": 2e-3, "b": 2e-3}
    )
    assert seconds == pytest.approx({"a": 2e-3, "b": 3e-3})


NEW = (
    "| Shape | Ratio |\n|---|---|\n| a \\1 µ | 1.50 |\n\nMeasured on NVIDIA H100 PCIe.\n"
    "The ratio's geometric mean is **1.00** forward (worst 0.90) and **4.00** backward (worst 0.70)."
)


def printing(text, status=0, needs=()):
    return Benchmark(shlex.join(["python", "-c", f"print({text!r}); raise SystemExit({status})"]), needs)


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """Copies of the page and the README for the command to write, and quick benchmarks behind its names."""
    (folder := tmp_path / "docs").mkdir()
    shutil.copy(command.DOCS / command.PAGE, folder)
    shutil.copy(command.ROOT / command.README, tmp_path)
    monkeypatch.setattr(command, "DOCS", folder)
    monkeypatch.setattr(command, "BENCHMARKS", dict.fromkeys(BENCHMARKS, printing(NEW)))
    return folder


def assert_replaced(folder, *names):
    assert (folder / command.PAGE).read_text("utf-8") == page.with_regions(PAGE, dict.fromkeys(names, NEW))
    assert all(page.regions((folder / command.PAGE).read_text("utf-8"))[name] == NEW for name in names)
    assert (folder / command.CHART).exists() == bool(names)
    readme = ((folder.parent if folder == command.DOCS else folder) / command.README).read_text("utf-8")
    assert (readme == README) == (not names)
    assert ("| Large matrix products | cuBLAS | 2.00 | 0.70 |" in readme) == ("gemm" in names)


def test_a_run_replaces_only_the_named_tables_and_draws_the_chart(docs):
    command.main(["gemm", "vm_*"])
    assert_replaced(docs, "gemm", "vm_contexts", "vm_memory", "vm_latencies")
    assert "NVIDIA H100 PCIe" in (docs / command.CHART).read_text("utf-8")
    assert command.chosen([]) == list(BENCHMARKS)


@pytest.mark.parametrize(
    ("benchmark", "message"),
    [
        (printing(NEW, status=3), "ended with status 3"),
        (printing("| Shape | Ratio |"), "printed no table"),
        (printing(NEW.rpartition("\n")[0]), "README needs a geometric mean from the table decode"),
        (printing(NEW, needs=("no_such_peer",)), "a peer is missing: pip install no_such_peer"),
        (Benchmark("./no-such-launcher python"), "no-such-launcher"),
    ],
)
def test_a_failure_keeps_its_table_and_lets_the_others_run(docs, benchmark, message):
    command.BENCHMARKS["decode"] = benchmark
    with pytest.raises(SystemExit, match=f"as they were:\n  decode: (?s:.*){message}"):
        command.main(["decode", "gemm"])
    assert_replaced(docs, "gemm")


def test_tables_saved_elsewhere_are_applied_without_undoing_newer_ones(docs, tmp_path):
    out = tmp_path / "new" / "folder"
    for name in ("gemm", "decode"):
        command.main([name, "--out", str(out)])
    assert_replaced(docs)
    assert_replaced(out, "gemm", "decode")
    command.main(["attention"])
    command.main(["--apply", str(out / command.SAVED)])
    assert_replaced(docs, "gemm", "decode", "attention")


def test_a_figure_goes_where_its_table_does(docs, tmp_path):
    figure, out = BENCHMARKS["data_parallel"].command.split()[-1], tmp_path / "out"
    program = f"import pathlib, sys; pathlib.Path(sys.argv[1]).write_text('drawn'); print({NEW!r})"
    program = f"import sys; assert sys.argv[1].startswith({str(tmp_path)!r}); {program}"
    command.BENCHMARKS["data_parallel"] = Benchmark(shlex.join(["python", "-c", program, figure]))
    command.main(["data_parallel", "--out", str(out)])
    assert not (tmp_path / figure).exists()
    command.main(["--apply", str(out / command.SAVED)])
    assert (tmp_path / figure).read_text() == "drawn"


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        (command.SAVED, NEW, "has no tables"),
        (command.SAVED, page.marked("gemm", NEW)[:-5], "has no end"),
        (command.SAVED, f"{page.marked('gemm', NEW)}\n{page.marked('gem', NEW)}", "no region for gem$"),
        (command.SAVED, page.marked("training", NEW), "README needs a row like"),
        (command.PAGE, PAGE, "old tables as well"),
    ],
    ids=["unmarked", "cut short", "unknown", "other rows", "a page"],
)
def test_a_bad_file_changes_nothing(docs, tmp_path, file, text, message):
    (tmp_path / file).write_text(text, "utf-8")
    with pytest.raises(SystemExit, match=message):
        command.main(["--apply", str(tmp_path / file)])
    assert_replaced(docs)


def test_an_unknown_name_or_one_with_no_region_runs_nothing(docs):
    with pytest.raises(SystemExit, match="no benchmark is named gem;"):
        command.main(["gemm", "gem"])
    command.BENCHMARKS["new"] = printing(NEW)
    with pytest.raises(SystemExit, match="no region for new"):
        command.main(["gemm", "new"])
    assert_replaced(docs)
