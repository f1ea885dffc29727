"""ck.custom_vjp."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cukern._base import FLOAT32, Tree, float_name, symbolic, trees
from cukern._base.tape import Traced, untraced, wants_gradient
from cukern._cuda import CHUNK_BYTES, runtime
from cukern._dispatch import Array, checks, placement
from cukern._dispatch.primitive import trace_results
from cukern._ops import memory


class custom_vjp:
    """`f` with a gradient of your own, as in JAX. Give it with `.defvjp(fwd, bwd)`.

    Args:
        f: takes and returns trees. It runs when no gradient is being taken.
        nondiff_argnums: the positions of arguments that have no gradient, such as functions and settings.

    >>> @ck.custom_vjp
    ... def straight_through(x):
    ...     return np.round(x)
    >>> straight_through.defvjp(lambda x: (np.round(x), None), lambda residuals, dy: (dy,))
    >>> ck.value_and_grad(lambda x: ck.sum(3 * straight_through(x)))(np.array([0.25, 1.75]))
    (array(6.), array([3., 3.]))
    """

    def __init__(self, f: Callable[..., Any], nondiff_argnums: int | Sequence[int] = ()) -> None:
        checks.function("f", f)
        functools.update_wrapper(self, f, updated=())
        self._f, self._name = f, getattr(f, "__name__", type(f).__name__)
        self._nondiff = checks.integers("nondiff_argnums", nondiff_argnums)
        self._rules: tuple[Callable[..., Any], Callable[..., Any]] | None = None

    def defvjp(self, fwd: Callable[..., tuple[Tree, Any]], bwd: Callable[..., tuple[Tree, ...]]) -> None:
        """Sets the two functions that run in the place of `f` under a gradient. Both get plain arrays.

        Args:
            fwd: takes the arguments of `f`, and returns its result and the *residuals*, which are whatever `bwd` needs.
            bwd: `bwd(*nondiff_args, residuals, cotangent)` returns a tuple with the gradient of each other positional
                argument, in which None stands for zeros. The cotangent is a tree like the result. Its arrays are
                C-contiguous, aligned to 16 bytes and in the result's dtypes, and `bwd` may write to them. It has None
                where the result has no floats.
        """
        checks.function("fwd", fwd)
        checks.function("bwd", bwd)
        self._rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = trees.values((args, kwargs))
        if (symbol := symbolic.among(leaves)) is not None:  # The rules may launch kernels, so ck.fuse stops here.
            return symbol.call_on_data(self, args, kwargs)
        traced = [x for x in leaves if isinstance(x, Traced)]
        if not traced:
            return self._f(*args, **kwargs)
        if self._rules is None:
            raise TypeError(f"{self._name} has no gradient yet; call its defvjp(fwd, bwd) first")
        args, kwargs = self._by_position(args, kwargs)
        nondiff = sorted(checks.positions("nondiff_argnums", self._nondiff, len(args)))
        inputs = self._inputs(args, kwargs, nondiff)
        like = next(iter(inputs.values()), traced[0])
        plain, plain_kwargs = list(map(_plain, args)), {name: _plain(x) for name, x in kwargs.items()}
        result, residuals = self._forward(self._rules[0](*plain, **plain_kwargs), placement.location(like))
        outputs = list(filter(_is_float_array, trees.values(result)))
        if not inputs or not outputs:  # With no inputs, this is ck.evaluate.
            return trees.map_values(lambda x: type(like)(x, like.tape) if _is_float_array(x) else x, result)

        bwd = functools.partial(self._rules[1], *(plain[i] for i in nondiff), residuals)
        positions = [i for i in range(len(args)) if i not in nondiff]
        pullback = _Pullback(f"the bwd of {self._name}", bwd, result, args, positions, inputs)
        if like.tape.listener:
            like.tape.listener(
                self._name, [self, *(x for x in trees.values((args, kwargs)) if not isinstance(x, Traced))]
            )
        tracers = iter(trace_results(type(like), outputs, like.tape, [x.node for x in inputs.values()], pullback))
        return trees.map_values(lambda x: next(tracers) if _is_float_array(x) else x, result)

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        """None for a function in C, such as NumPy's, whose many options a rule for it would not expect."""
        f = self._f.func if isinstance(self._f, functools.partial) else self._f
        is_python = inspect.isfunction(f) or inspect.ismethod(f) or inspect.isfunction(type(f).__call__)
        return inspect.signature(self._f) if is_python else None

    def _by_position(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Passes by position every argument that has one, including those left at their defaults."""
        if self._signature is None or (not kwargs and len(args) == len(self._signature.parameters)):
            return args, kwargs
        bound = self._signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.args, {name: x for name, x in bound.kwargs.items() if name in kwargs}

    def _inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any], nondiff: list[int]) -> dict[trees.Keys, Traced]:
        """The arrays that want gradients, by their keys in `args`."""
        inputs: dict[trees.Keys, Traced] = {}
        for keys, x in trees.keyed_leaves(dict(enumerate(args)) | kwargs):
            if not wants_gradient(x):
                continue
            is_keyword = isinstance(keys[0], str)
            name = trees.path_of(str(keys[0]), keys[1:]) if is_keyword else trees.path_of("args", keys)
            x.check_is_live(name)
            if is_keyword or keys[0] in nondiff:
                why = "has no position" if is_keyword else "is in nondiff_argnums"
                raise TypeError(
                    f"{name} of {self._name} {why}, so its gradient would be dropped; "
                    "make it an ordinary positional argument, or pass ck.stop_gradient of it"
                )
            if x.tape is not next(iter(inputs.values()), x).tape:
                raise TypeError(f"{self._name} got arrays from two nested gradients; only first order is supported")
            inputs[keys] = x
        return inputs

    def _forward(self, pair: Any, device: int | None) -> tuple[Tree, Any]:
        """Checks what `fwd` returned, and makes each float of its result an array."""
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(
                f"the fwd of {self._name} must return a pair of the result and residuals, got {_kind(pair)}"
            )
        if any(map(wants_gradient, trees.values(pair))):
            raise TypeError(
                f"the fwd of {self._name} closes over an array that is being differentiated, whose gradient would be "
                "dropped; pass that array as an argument, or close over ck.stop_gradient of it"
            )

        def output(path: str, x: Any) -> Any:
            x = placement.adopt(path, untraced(x))
            if isinstance(x, float | np.generic) and float_name(np.result_type(x)):
                return checks.array(path, x, device)
            if not (placement.is_array(x) or isinstance(x, int | str | np.generic)):
                raise TypeError(
                    f"{path} of the fwd of {self._name} is {_kind(x)}; it must be an array, or a tree of them"
                )
            return x

        return trees.map_checked(output, pair[0], "the result"), _plain(pair[1])


class _Form:
    """An array without its memory. It is a leaf of a tree, so it cannot be a tuple."""

    def __init__(self, x: Array) -> None:
        self.shape, self.dtype, self.device = x.shape, x.dtype, placement.location(x)


class _Pullback:
    """Calls a user's `bwd` and checks what it returns. Of the call's arrays, it keeps only the residuals."""

    def __init__(
        self,
        name: str,
        bwd: Callable[[Tree], Any],
        result: Tree,
        args: Sequence[Tree],
        positions: list[int],
        inputs: dict[trees.Keys, Traced],
    ) -> None:
        self._name, self._bwd, self._positions = name, bwd, positions
        self._result = trees.map_values(lambda x: _Form(x) if _is_float_array(x) else None, result)
        self._inputs = {keys: _Form(x) for keys, x in inputs.items()}
        self._leaves = {i: {keys for keys, _ in trees.keyed_leaves(args[i], (i,))} for i in positions}

    def __call__(self, cotangents: list[Array | None]) -> list[Array | None]:
        gradients = self._matched(self._bwd(self._cotangent(cotangents)))
        _make_private(gradients)
        return gradients

    def _cotangent(self, arrays: list[Array | None]) -> Tree:
        """Moves the arrays into the result's tree. The list is emptied, so one that `bwd` returns has no other user."""

        def take(form: _Form) -> Array:
            x = arrays.pop()
            return memory.full(form.shape, 0, form.dtype, form.device) if x is None else x

        _make_private(arrays)
        arrays.reverse()
        return trees.map_values(take, self._result)

    def _matched(self, returned: Any) -> list[Array | None]:
        if not isinstance(returned, tuple | list) or len(returned) != len(self._positions):
            raise TypeError(
                f"{self._name} must return a tuple of {len(self._positions)}, with a gradient or None for each "
                f"positional argument that is not in nondiff_argnums; got {_kind(returned)}"
            )
        by_position = dict(zip(self._positions, returned, strict=True))
        gradients = [self._checked(keys, self._find(by_position, keys), form) for keys, form in self._inputs.items()]
        for i in self._positions:
            if any(keys[0] == i for keys in self._inputs):
                for keys, _ in trees.keyed_leaves(by_position[i], (i,)):
                    if keys not in self._leaves[i]:
                        raise ValueError(
                            f"{self._name} gave a gradient for {trees.path_of('args', keys)}, which is not an array; "
                            "each gradient must have the structure of its argument"
                        )
        return gradients

    def _find(self, tree: Tree, keys: trees.Keys) -> Any:
        for key in keys:
            if tree is None:
                break
            if key not in (branches := trees.branches(tree) or {}):
                raise ValueError(
                    f"{self._name} gave no gradient for {trees.path_of('args', keys)}; "
                    "each gradient must have the structure of its argument, with None for zeros"
                )
            tree = branches[key]
        return tree

    def _checked(self, keys: trees.Keys, given: Any, form: _Form) -> Array | None:
        if given is None:
            return None
        name = f"the gradient that {self._name} gave for {trees.path_of('args', keys)}"
        x = untraced(placement.adopt(name, given))
        if isinstance(x, float | np.generic):
            x = checks.array(name, x, form.device)
        if not placement.is_array(x):
            raise TypeError(f"{name} is {_kind(x)}; it must be an array or None")
        checks.float_dtype(name, x.dtype)
        checks.has_shape(name, x, form.shape, "as the argument has")
        if (device := placement.location(x)) != form.device:
            raise TypeError(
                f"{name} is on {placement.describe(device)}; it must be on {placement.describe(form.device)}"
            )
        # Who else uses another library's memory cannot be told.
        return x if x is given or device is None else memory.copy(x)


def _make_private(arrays: list[Array | None]) -> None:
    """Replaces each array by one in C order, aligned to 16 bytes, whose memory nothing else uses.

    A cotangent may also be another array's, and `bwd` may write to it. A gradient may be a residual, or a buffer that
    `bwd` fills anew at every call. On a GPU a copy would cost about as much as the user's kernel, so it is made only if
    the memory has another user, as the reference counts show. The caller must hold the arrays by this list alone.
    """
    for i in range(len(arrays)):
        if (x := arrays[i]) is None:
            continue
        device = placement.location(x)
        if (
            device is not None
            and x.flags.c_contiguous
            and not x.data.ptr % CHUNK_BYTES
            and not placement.is_read_only(x)
        ):
            x = arrays[i] = _alias(x)
            if _references(x) == _references(_alias(placement.empty((1,), FLOAT32, device))):
                continue
        arrays[i] = memory.copy(x)


def _alias(x: Array) -> Array:
    """A new array over the same memory, which does not keep `x` alive."""
    return runtime.array_over(x.data, x.shape, x.dtype, x.strides)


def _references(x: Array) -> tuple[int, int]:
    """Every other view of a CuPy array's memory holds either the same pointer object or the same allocation."""
    return sys.getrefcount(x.data), sys.getrefcount(x.data.mem)


def _plain(tree: Tree) -> Tree:
    """A tree with nothing traced stays as it is, since copying would turn a dict's subclass into a dict."""
    return trees.map_values(untraced, tree) if any(isinstance(x, Traced) for x in trees.values(tree)) else tree


def _is_float_array(x: Any) -> bool:
    return placement.is_array(x) and bool(float_name(x.dtype))


def _kind(x: Any) -> str:
    if placement.is_array(x):
        return "an array"
    return f"a {type(x).__name__}" + (f" of {len(x)}" if isinstance(x, tuple | list) else "")
