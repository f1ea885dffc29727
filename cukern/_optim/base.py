"""What all optimizers do alike: matching trees, the learning rate, ck.capture, and saving and loading."""

import abc
import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from cukern._base import FLOAT64, Tree, trees
from cukern._cuda import graphs, runtime
from cukern._dispatch import Array, Primitive, checks, placement, planned_with_late_floats
from cukern._dispatch.signatures import Fixed
from cukern._ops import memory
from cukern._optim import factors, per_leaf, state_dicts, state_file, tensors
from cukern._optim.per_leaf import PerLeaf
from cukern._optim.slots import Slot

_live: "weakref.WeakValueDictionary[int, Optimizer]" = weakref.WeakValueDictionary()
# The constructors' settings other than lr, and the name that other libraries have for lr.
_READ_ONCE = {
    *("betas", "eps", "weight_decay", "lr_scale", "momentum", "nesterov", "dampening"),
    *("ns_coefficients", "ns_steps", "adjust_lr_fn", "learning_rate"),
}


class Optimizer(abc.ABC):
    """A subclass has its own settings, which are a NamedTuple, names its moments, and gives each step's factors."""

    _name: ClassVar[str]  # in a saved state
    _update: ClassVar[Primitive]  # of the slots, the gradients, the leaves' settings, the factors and then the form

    @staticmethod
    @abc.abstractmethod
    def _checked(*settings: Any, **named: Any) -> Any:
        """The subclass's settings, from their values as a user or a saved state gives them."""

    @staticmethod
    @abc.abstractmethod
    def _moment_names(settings: Any) -> tuple[str, ...]:
        """The arrays that it keeps for each parameter, apart from a master copy."""

    @abc.abstractmethod
    def _factors(self, lr: float, step_size: float) -> tuple[float, ...]:
        """The numbers of the coming step, as its kernel's struct, which starts with these two."""

    def _lr_divisor(self) -> float:
        """What the coming step divides the learning rate by, to get its step size."""
        return 1.0

    def _form(self) -> tuple[Any, ...]:
        """The settings that decide what a step launches, which a recorded graph cannot follow."""
        return ()

    def _check_parameter(self, name: str, x: Array) -> None:  # noqa: B027 (most optimizers take any shape)
        pass

    def __init__(self, params: Tree, lr: Any, settings: Sequence[Any], weight_decay: Tree, lr_scale: Tree) -> None:
        self._lr, self._settings, self._steps = _host_lr(lr), self._checked(*settings), 0
        self._device, arrays = tensors.changeable("params", params)
        if not arrays:
            raise ValueError("params holds no array")
        for path, x in arrays.items():
            self._check_parameter(f"params{path}", x)
        self._paths, self._outline = trees.paths(params), trees.flatten(params)[1]
        given = zip(PerLeaf._fields, (lr_scale, weight_decay), strict=True)
        numbers = PerLeaf(*(per_leaf.from_tree(name, tree, self._paths) for name, tree in given))
        self._leaf_settings = placement.empty((len(arrays), len(numbers)), FLOAT64, self._device)
        self._set_per_leaf(numbers)
        self._slots = {path: Slot.of(x, len(self._moment_names(self._settings))) for path, x in arrays.items()}
        # Under ck.capture the learning rate may be set to an array, whose value stays on the GPU until it is asked for.
        self._lr_array, self._is_lr_on_device = placement.empty((), FLOAT64, self._device), False
        self._graph_that_set_lr: weakref.ref[graphs.Graph] | None = None
        self._fix_arguments()

    def _set_per_leaf(self, numbers: PerLeaf) -> None:
        self._per_leaf = numbers
        factors.store_all([x for pair in zip(*numbers, strict=True) for x in pair], self._leaf_settings.reshape(-1))

    def _fix_arguments(self) -> None:
        slots = tuple(self._slots), tuple(self._slots.values())
        self._fixed = Fixed((self._update, self._device, *slots, self._leaf_settings, self._form()))
        _live[id(self)] = self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _READ_ONCE:  # Only a warning, since a program may keep attributes of its own here.
            warnings.warn(
                f"assigning {name} does not change {type(self).__name__}'s steps: only lr can be assigned, and the "
                "other settings are passed to the constructor",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no graph or plan, and a weak reference cannot be pickled."""
        return vars(self) | {"_graph_that_set_lr": None, "_fixed": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._fix_arguments()

    @property
    def lr(self) -> float:
        """The learning rate. Set it between steps, to a number or a 0-d array, to follow a schedule."""
        self._refuse_in_graph("reading lr")
        return self._known_lr()

    @lr.setter
    def lr(self, value: Any) -> None:
        value, graph = checks.constant("lr", placement.adopt("lr", value)), self._graph()
        if graph and _is_scalar_array(value) and runtime.is_device_array(value):
            memory.copyto(self._lr_array, value)
            self._graph_that_set_lr = weakref.ref(graph)
            graph.before_launch.append(lambda: setattr(self, "_is_lr_on_device", True))
            return
        lr = _host_lr(value)
        if graph:
            self._graph_that_set_lr = None
            graph.before_launch.append(lambda: setattr(self, "lr", value))
        else:
            self._lr, self._is_lr_on_device = lr, False

    def _known_lr(self) -> float:
        if self._is_lr_on_device:
            self._lr, self._is_lr_on_device = placement.asnumpy(self._lr_array).item(), False
        return self._lr

    def _graph(self) -> graphs.Graph | None:
        """Returns the graph that ck.capture is recording this optimizer's work into."""
        graph = graphs.recording()
        return graph if graph and graph.device == self._device else None

    def _refuse_in_graph(self, what: str) -> None:
        if self._graph():
            raise RuntimeError(f"{what} inside ck.capture would happen only once, while recording; do it outside")

    def step(self, grads: Tree) -> None:
        """Updates every parameter. `grads` has the structure and shapes of `params`, in any float dtypes."""
        gradients, outline = trees.flatten(grads)
        if outline != self._outline:
            gradients = list(trees.leaves_like("grads", grads, "params", self._paths).values())
        if graph := self._graph():
            self._record_step(graph, gradients)
        else:
            _step(self._fixed, gradients, self._next_factors(self._known_lr()))
            self._steps += 1

    def _next_factors(self, lr: float | None) -> tuple[float, ...]:
        """The factors of the coming step. With no `lr`, `factors.apply_lr` must complete them on the GPU."""
        divisor = self._lr_divisor()
        return self._factors(0.0, divisor) if lr is None else self._factors(lr, lr / divisor)

    def _record_step(self, graph: graphs.Graph, gradients: list[Any]) -> None:
        """A graph's arguments are fixed, so its kernel reads the factors from memory, written before each launch."""
        count, fixed = len(self._next_factors(None)), self._fixed
        stored = runtime.array_over(graph.lasting_memory(8 * count), (count,), FLOAT64, (8,))
        graph_applies_lr = self._graph_that_set_lr is not None and self._graph_that_set_lr() is graph
        if graph_applies_lr:
            factors.apply_lr(stored, self._lr_array)
        _step(fixed, gradients, stored)

        def check() -> None:
            if self._fixed is not fixed:
                raise RuntimeError(
                    f"this function was captured before its {self._name} loaded a state that needs other launches; "
                    "call ck.capture again, or load the state first"
                )

        def prepare() -> None:
            factors.store(self._next_factors(None if self._is_lr_on_device else self._lr), stored)
            if self._is_lr_on_device and not graph_applies_lr:
                factors.apply_lr(stored, self._lr_array)
            self._steps += 1

        graph.before_launch.insert(0, check)  # first, so that no other optimizer has advanced if it raises
        graph.before_launch.append(prepare)

    def state_dict(self) -> dict[str, Any]:
        """The settings, the count of steps and a copy of the state, on the parameters' device, but no parameters."""
        return self._state_dict(memory.copy)

    def _state_dict(self, take: Callable[[Array], Array]) -> dict[str, Any]:
        self._refuse_in_graph("saving the state")
        names = self._moment_names(self._settings)
        state = trees.map_values(take, {path: slot.state(names) for path, slot in self._slots.items()})
        numbers = {name: per_leaf.stored(each, self._paths) for name, each in self._per_leaf._asdict().items()}
        settings = {"lr": self._known_lr(), **self._settings._asdict(), **numbers}
        return state_dicts.build(self._name, self._steps, settings, state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes over all that `state_dict()` gave, from the host or any GPU. If it does not fit, nothing changes."""
        self._refuse_in_graph("loading a state")
        given = state_dicts.as_version_2(state_dict, self._name, ("lr", *self._settings._fields, *PerLeaf._fields))
        lr = checks.number_in("lr", given["lr"], 0)
        settings = self._checked(*(given[name] for name in self._settings._fields))
        numbers = PerLeaf(*(per_leaf.from_stored(name, given[name], self._paths) for name in PerLeaf._fields))
        names, slots, form = self._moment_names(settings), self._slots, self._form()
        if names != self._moment_names(self._settings):
            slots = {path: Slot.of(slot.parameter, len(names)) for path, slot in slots.items()}
        state, missing = state_dicts.missing_from_first_release(given["state"], list(slots))
        for path in missing:
            state[path] = Slot.of(slots[path].parameter, len(names)).state(names)
        state_dicts.copy_into({path: slot.state(names) for path, slot in slots.items()}, state, self._device)
        self._set_per_leaf(numbers)
        self._lr, self._settings, self._steps, self._is_lr_on_device = lr, settings, given["steps"], False
        if slots is not self._slots or form != self._form():
            self._slots = slots
            self._fix_arguments()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the `state_dict()` to a file, which a failure leaves as it was. Save the parameters beside it.

        >>> import tempfile
        >>> w = np.ones(2, ck.bfloat16)
        >>> first, second = ck.optim.Adam([w], lr=0.25), ck.optim.Adam([w.copy()])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     first.save(f"{folder}/optimizer.npz")
        ...     second.load(f"{folder}/optimizer.npz")
        >>> second.lr
        0.25
        """
        state_file.write(path, self._state_dict(placement.asnumpy))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Takes over the settings and state that `save` wrote. If they do not fit, nothing changes."""
        self.load_state_dict(state_file.read(path))


def parameters_on(device: int) -> list[Array]:
    """Returns the parameters of all live optimizers on that GPU."""
    optimizers = [each for reference in _live.valuerefs() if (each := reference()) and each._device == device]
    return [slot.parameter for each in optimizers for slot in each._slots.values()]


def _is_scalar_array(x: Any) -> bool:
    return placement.is_array(x) and x.ndim == 0 and x.dtype != bool


def _host_lr(value: Any) -> float:
    value = checks.constant("lr", placement.adopt("lr", value))
    return checks.number_in("lr", placement.asnumpy(value)[()] if _is_scalar_array(value) else value, 0)


@planned_with_late_floats
def _step(fixed: Fixed, given: Sequence[Any], step_factors: Any) -> None:
    """Validates the gradients and applies them. The factors are a NamedTuple, or are stored in an array."""
    (update, device, paths, slots, leaf_settings, form), gradients = fixed, []
    for path, slot, x in zip(paths, slots, given, strict=True):
        checks.writable(f"params{path}", slot.parameter)  # a NumPy array may have been made read-only since
        gradients.append(tensors.float_array(f"grads{path}", x, slot.parameter.shape))
        if (here := placement.location(gradients[-1])) != device:
            raise TypeError(
                f"grads{path} is on {placement.describe(here)} but params is on {placement.describe(device)}"
            )
    for i, j in placement.overlaps([*gradients, *(slot.parameter for slot in slots)]):
        if i < len(slots) <= j and placement.share_memory(gradients[i], slots[j - len(slots)].parameter):
            gradients[i] = memory.copy(gradients[i])
    update(device, slots, gradients, leaf_settings, step_factors, *form)
