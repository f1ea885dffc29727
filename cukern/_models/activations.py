"""The activation functions that a config may name. Each is fused into one kernel."""

import math
from collections.abc import Callable
from functools import cache

from cukern._dispatch import Array
from cukern._models.config import Entries
from cukern._ops.elementwise.api import clip, erf, gelu, relu, sigmoid, silu, softplus, sqrt, square, tanh, where
from cukern._transforms.fuse.api import fuse

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": gelu,
    "gelu_10": lambda x: clip(gelu(x), -10, 10),
    "gelu_new": lambda x: gelu(x, approximate=True),
    "hardswish": lambda x: x * clip(x + 3, 0, 6) / 6,
    "laplace": lambda x: (1 + erf((x - 0.707107) / (0.282095 * math.sqrt(2)))) / 2,
    "leaky_relu": lambda x: where(x > 0, x, 0.01 * x),
    "linear": lambda x: 1 * x,
    "mish": lambda x: x * tanh(softplus(x)),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "relu": relu,
    "relu2": lambda x: square(relu(x)),
    "relu6": lambda x: clip(x, 0, 6),
    "sigmoid": sigmoid,
    "silu": silu,
    "sqrtsoftplus": lambda x: sqrt(softplus(x)),
    "tanh": tanh,
}
_SYNONYMS = {"gelu_python": "gelu", "swish": "silu"}
_SYNONYMS |= dict.fromkeys(["gelu_accurate", "gelu_fast", "gelu_python_tanh", "gelu_pytorch_tanh"], "gelu_new")
NAMES = tuple(sorted(_FUNCTIONS | _SYNONYMS))


def parse(entries: Entries, key: str, default: str) -> str:
    """The activation that the config names under `key`, with a synonym replaced by its usual name."""
    entries.refuse_unsupported({key: NAMES})
    name: str = entries.get(key, default)
    return _SYNONYMS.get(name, name)


@cache
def plain(name: str) -> Callable[[Array], Array]:
    return fuse(lambda x: _FUNCTIONS[name](x))


@cache
def gated(name: str) -> Callable[[Array, Array], Array]:
    return fuse(lambda gate, up: _FUNCTIONS[name](gate) * up)
