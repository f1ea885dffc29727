"""Compilation and its disk cache."""

import subprocess
import sys
from pathlib import Path

import pytest

from cukern._cuda import cache, compiler, sources, timing

pytestmark = pytest.mark.compiler
FILES = {
    "main.cu": '#include "a/value.cuh"\nextern "C" __global__ void put(float* x) { *x = VALUE * CK_N * x[1]; }',
    "a/value.cuh": "#define VALUE 3.f",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUKERN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compilations(monkeypatch):
    calls, real = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *args: calls.append(args) or real(*args))
    return calls


def build(files=FILES, n=1, arch="sm_80"):
    return compiler.build(files, {"CK_N": n}, arch)


def test_a_second_build_comes_from_the_disk(compilations):
    assert build() == build()
    assert len(compilations) == 1
    assert build().image.startswith(b"\x7fELF")


def test_whatever_shapes_the_code_is_in_the_key(compilations, monkeypatch):
    builds = [build(), build(n=2), build(arch="sm_90a"), build(FILES | {"a/value.cuh": "#define VALUE 5.f"})]
    assert len({each.image for each in builds}) == 4
    monkeypatch.setenv("CUKERN_NVRTC_OPTIONS", "-lineinfo")
    build()
    monkeypatch.setattr(compiler, "version", lambda: "99.0")
    build()
    assert len(compilations) == 6


def test_headers_of_headers_are_read():
    files = sources.read_with_headers("kernels/attention/hopper/forward.cu")
    assert next(iter(files)) == "kernels/attention/hopper/forward.cu"
    assert "namespace ck" in files["core/types.cuh"]


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:10], lambda x: x[:-1], lambda x: x[:-99] + bytes([x[-99] ^ 1]) + x[-98:]]
)
def test_a_damaged_entry_is_compiled_again_and_mended(folder, damage):
    good = build()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert build().image == good.image
    assert cache.read(entry.name).endswith(good.image)


def test_a_home_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch, compilations):
    (tmp_path / "home").write_text("a file, so that not even root can make a folder in it")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("CUKERN_CACHE_DIR")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert build().image == build().image
    assert len(compilations) == 2


def test_readers_never_see_part_of_an_entry(folder):
    program = """
import sys
from cukern._cuda import cache
for _ in range(100):
    cache.write("key", sys.argv[1].encode() * 500_000)
    assert len(set(cache.read("key")[::1000])) == 1
"""
    root = Path(__file__).parents[2]
    processes = [subprocess.Popen([sys.executable, "-c", program, letter], cwd=root) for letter in "abcd"]
    assert [process.wait(timeout=120) for process in processes] == [0] * 4
    assert [path.name for path in folder.iterdir()] == ["key"]


def test_an_error_shows_the_compilers_words_and_is_not_cached(folder):
    with pytest.raises(RuntimeError, match='identifier "nonsense" is undefined'):
        build(FILES | {"a/value.cuh": "#define VALUE nonsense"})
    assert not folder.exists()


def test_an_undeclared_variant_is_refused():
    with pytest.raises(LookupError, match="does not declare"):
        timing.PREPARE.build(("other",), "sm_80")
