import pytest

from cukern._dispatch import plans
from tests import emulator
from tests.emulator import fake_streams, native


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """Makes cukern.torch take CPU tensors for those of a fake GPU, and CuPy's current stream for torch's."""
    torch = pytest.importorskip("torch")
    from cukern._torch import bridge

    monkeypatch.setattr(plans, "cache", type(plans.cache)())  # other tests must not find plans for CPU tensors
    monkeypatch.setattr(bridge, "gpu_of", lambda x: 0 if x.is_cpu else None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: fake_streams.current().ptr, raising=False)


@pytest.fixture(autouse=True)
def _seeded():
    """Dropout draws from torch's global generators, which start from another seed in each process."""
    pytest.importorskip("torch").manual_seed(0)


@pytest.fixture(autouse=True)
def _emulated_target(request):
    """Runs the kernels of the target `EMULATED` on the emulator."""
    if not ("target" in request.fixturenames and request.node.get_closest_marker("emulator")):
        yield
        return
    request.getfixturevalue("cpu_as_gpu")
    with emulator.activate(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "borrow", lambda address, size, what: native.unmapped(address, size))  # it is torch's
        yield
