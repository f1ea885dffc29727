"""A Griffe extension that prepares cukern's docstrings for the API reference.

Griffe reads the source without running it, which is how `cukern.torch` is documented with no torch installed.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import griffe

import cukern

# A doctest runs from its first prompt to the next blank line.
EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
# These public names cannot carry a docstring of their own.
CONSTANTS = {
    "bfloat16": "The bfloat16 dtype, which is `ml_dtypes.bfloat16`.",
    "__version__": "The version, as a string.",
}


class Reference(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, loader: griffe.GriffeLoader, **kwargs: Any) -> None:
        for name, text in CONSTANTS.items():
            pkg.set_member(name, griffe.Attribute(name, docstring=griffe.Docstring(text)))
        # In the source, `exp = _unary(...)` is only an assignment. Its signature and docstring exist once it has run.
        for name in cukern.__all__:
            if inspect.isfunction(value := getattr(cukern, name)) and pkg[name].is_attribute:
                pkg.set_member(name, _inspected(name, value, loader))
        for item in _walk(pkg):
            _tidy(item)


def _inspected(name: str, function: Callable[..., Any], loader: griffe.GriffeLoader) -> griffe.Function:
    parameters = [
        griffe.Parameter(
            parameter.name,
            kind=griffe.ParameterKind[parameter.kind.name.lower()],
            default=None if parameter.default is parameter.empty else repr(parameter.default),
        )
        for parameter in inspect.signature(function).parameters.values()
    ]
    docstring = griffe.Docstring(
        inspect.getdoc(function) or "", parser=loader.docstring_parser, parser_options=loader.docstring_options
    )
    return griffe.Function(name, parameters=griffe.Parameters(*parameters), docstring=docstring)


def _walk(item: griffe.Object) -> Iterator[griffe.Object]:
    yield item
    for member in item.members.values():
        if isinstance(member, griffe.Object):
            yield from _walk(member)


def _tidy(item: griffe.Object) -> None:
    if item.docstring:
        item.docstring.value = EXAMPLE.sub(r"```pycon\n\g<0>\n```", item.docstring.value)
    if item.is_class:
        for member in list(item.members.values()):
            if isinstance(member, griffe.Object) and _is_noise(member):
                item.del_member(member.name)
    # Arrays are annotated as Any, because CuPy is optional, so the annotations would tell a reader little.
    if isinstance(item, griffe.Function):
        item.returns = None
        for parameter in item.parameters:
            parameter.annotation = None
    elif isinstance(item, griffe.Attribute):
        item.annotation = None


def _is_noise(member: griffe.Object) -> bool:
    """Griffe would list a class's __repr__ and the like, and the fields that the class's own docstring describes."""
    if member.name == "__init__" or (member.name == "__call__" and member.docstring):
        return False
    return member.name.startswith("_") or (member.is_attribute and not member.docstring)
