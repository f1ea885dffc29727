"""The one way to declare an op: a name and a body for each place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, ParamSpec, TypeVar

from cukern import _trace
from cukern._cuda import runtime

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Primitive(Generic[Arguments, Result]):
    """Both bodies take the same arguments, which the public function has validated and made canonical."""

    name: str
    numpy: Callable[Arguments, Result]
    cuda: Callable[Arguments, Result]

    def __call__(self, device: int | None, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        _trace.begin_call(self.name, device)
        if device is None:
            _trace.note("its arrays are on the host")
            return self.numpy(*args, **kwargs)
        with runtime.on_device(device):
            return self.cuda(*args, **kwargs)
