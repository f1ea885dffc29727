"""Checks that two contenders computed the same array, or drew theirs from the same distribution."""

from collections.abc import Callable, Mapping
from typing import Any

TILE_ROWS, TILE_COLUMNS = 16, 128


def assert_agree(what: str, got: Any, wanted: Any, *, overall: float = 6e-3, in_a_tile: float = 2.5e-2) -> None:
    """Bounds the difference's norm relative to that of `wanted`, overall and in each tile.

    The overall norm of a large array hides a wrong tile, and any region of small values. A single row would be too
    little to judge by, since it may cancel to nothing. The arrays are float32, of NumPy or of torch.
    The defaults suit results that were rounded to bfloat16 a few times.
    """
    if got.shape != wanted.shape:
        raise AssertionError(f"{what}: the shapes are {tuple(got.shape)} and {tuple(wanted.shape)}")
    errors, sizes = _as_matrix((got - wanted) ** 2), _as_matrix(wanted**2)
    if not errors.sum() <= overall**2 * sizes.sum():
        raise AssertionError(f"{what}: they differ by {float(errors.sum() / sizes.sum()) ** 0.5:.1e}")
    for error, size in zip(_tile_sums(errors), _tile_sums(sizes), strict=True):
        if (wrong := error > in_a_tile**2 * size).any():
            worst = float((error[wrong] / size[wrong]).max()) ** 0.5
            raise AssertionError(f"{what}: they differ by up to {worst:.1e} in {int(wrong.sum())} tiles")


def check_agreement(calls: Mapping[str, Callable[[], Any]], judge: str, **tolerances: float) -> None:
    """Each call gives a sequence of arrays, and is made once. The tolerances are those of `assert_agree`."""
    import torch  # here, since the other checks do without it

    expected = [x.detach().float() for x in calls[judge]()]
    for name in calls.keys() - {judge}:
        for x, wanted in zip(calls[name](), expected, strict=True):
            got = (x.detach() if torch.is_tensor(x) else torch.from_dlpack(x)).float()
            assert_agree(f"{name} and {judge}", got, wanted, **tolerances)


def assert_same_noise(what: str, got: Any, wanted: Any, mean: Any) -> None:
    """For results under different dropout masks. `mean` is the result with no dropout, and so what both should average.

    Each is `mean` plus noise. That of `got` must be as large as that of `wanted`, and have no part along `mean`.
    """
    gain = float((got * mean).sum() / (mean**2).sum())
    if not abs(gain - 1) <= 0.02:
        raise AssertionError(f"{what}: the first averages {gain:.3f} times the result with no dropout")
    noise = float(((got - mean) ** 2).sum() / ((wanted - mean) ** 2).sum()) ** 0.5
    if not abs(noise - 1) <= 0.1:
        raise AssertionError(f"{what}: the first has {noise:.2f} times the noise of the second")


def _as_matrix(x: Any) -> Any:
    """With three axes or more, the rows are those of the first two, such as batch and tokens."""
    return x.reshape(x.shape[0] * x.shape[1], -1) if x.ndim > 2 else x.reshape(len(x) if x.ndim == 2 else 1, -1)


def _tile_sums(x: Any) -> list[Any]:
    """Tiles are laid from both ends of each axis, so that whole ones cover a ragged edge."""
    rows, columns = x.shape
    height, width = min(TILE_ROWS, rows), min(TILE_COLUMNS, columns)
    down, across = rows // height, columns // width
    return [
        x[top : top + down * height, left : left + across * width].reshape(down, height, across, width).sum((1, 3))
        for top in {0, rows % height}
        for left in {0, columns % width}
    ]
