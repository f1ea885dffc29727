import sys
from types import SimpleNamespace

import numpy as np
import pytest

import cukern as ck

X = np.ones((1, 300, 2, 64), np.float16)


def test_explain_lists_each_call_and_keeps_the_result(path):
    x = path.put(X)
    report = ck.explain(lambda x, fn: ck.attention(ck.attention(x, x, x), x, x) * fn, x, fn=2)
    assert [call.op for call in report.calls] == ["attention"] * 2
    assert report.kernels == ([] if path.name == "numpy" else [f"attention_{path.name}"] * 2)
    assert (ck.asnumpy(report.result) == 2).all()
    assert ("NumPy reference" if path.name == "numpy" else "registers") in repr(report)
    assert ("<details>" in report._repr_html_()) == (path.name != "numpy")


def test_explain_nests_and_stops_listening():
    outer = ck.explain(ck.explain, ck.attention, X, X, X)
    ck.attention(X, X, X)
    assert len(outer.calls) == len(outer.result.calls) == 1
    assert repr(ck.explain(len, X)) == "no cukern operator was called"


def test_bench_on_the_host_reports_the_median_after_warming_up(monkeypatch):
    clock = [0.0]
    durations = iter([50, 50, 0.25, 0.125, 4])
    monkeypatch.setattr("cukern._tools.bench.time", SimpleNamespace(perf_counter=lambda: clock[0]))
    timing = ck.bench(lambda: clock.__setitem__(0, clock[0] + next(durations)))
    assert (timing.samples, timing.seconds) == ((0.25, 0.125, 4), 0.25)
    assert repr(timing) == "250 ms on the CPU\n  3 runs  125 ms to 4 s"
    assert "<table>" in timing._repr_html_()


@pytest.mark.gpu
def test_bench_finds_the_gpu_in_arguments_results_and_closures(cupy):
    x = cupy.asarray(X)
    for timing in (ck.bench(cupy.copyto, x, 1), ck.bench(x.copy), ck.bench(lambda: ck.attention(x, x, x) is None)):
        assert timing.device != "the CPU"
        assert timing.seconds > 0


def test_show_config_says_when_the_cache_cannot_be_written(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUKERN_CACHE_DIR", str(tmp_path / "file" / "cache"))
    ck.show_config()
    assert "not writable" in capsys.readouterr().out


def test_show_config_renders_as_escaped_html_in_jupyter(monkeypatch):
    shown = []
    monkeypatch.setenv("CUKERN_CACHE_DIR", "/<b>")
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=object))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=shown.append))
    ck.show_config()
    assert "/&lt;b&gt;" in shown[0]._repr_html_()


def test_explain_counts_an_operators_copies_as_part_of_it(device):
    x = device.put(np.ones((3, 5), np.float32))
    report = ck.explain(lambda: ck.sum(ck.softmax(x.T)))
    assert [(call.op, len(call.launches)) for call in report.calls] == [("softmax", 2), ("sum", 1)]
    assert report.kernels == ["map_elements", "softmax_rows", "reduce_rows"]
