"""Reads the layout of a struct from its declaration in cuda_src/, without a compiler.

A struct that Python packs must keep to this subset of C++. Anything else raises, and the tests hold every layout that
is read to the compiler's.

- A field is a number, a pointer, an `enum class`, another such struct, or a one-dimensional array of these. It has no
  initialiser. What a pointer points to is never looked up, so that may be any type.
- A struct may be a template, be nested in another, and have `alignas`. It has no base class. Its methods (marked
  CK_DEVICE) and static members are skipped.
- A type may be named through a plain `using` alias, a template parameter or a CK_ macro.
- A length is arithmetic (+ - * / <<) on literals, `constexpr` integers, template parameters and CK_ macros.
  An enum's explicit value is one literal or constant.
- Declarations outside a struct start in the first column. Namespaces are ignored, so each name that is looked up must
  be declared only once in the kernel's source and headers.
"""

import re
import struct
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from cukern._cuda import sources
from cukern._cuda.layout import round_up


class Number(NamedTuple):
    name: str
    size: int
    alignment: int
    format: str  # as in the struct module


class Enum(NamedTuple):
    name: str
    size: int
    alignment: int
    format: str
    members: dict[str, int]


class Array(NamedTuple):
    size: int
    alignment: int
    item: "Type"
    length: int


class Field(NamedTuple):
    offset: int
    type: "Type"


class Record(NamedTuple):
    name: str
    size: int
    alignment: int
    fields: dict[str, Field]


Type = Number | Enum | Array | Record
POINTER = Number("pointer", 8, 8, "<Q")
_FORMATS = {
    "bool": "?", "signed char": "b", "unsigned char": "B", "short": "h", "unsigned short": "H", "int": "i",
    "unsigned": "I", "long long": "q", "unsigned long long": "Q", "float": "f", "double": "d",
}  # fmt: skip

_HEAD = r"(?:template <(?P<parameters>[^\n]*?)>\s+)?struct (?:alignas\((?P<alignment>\w+)\) )?(?P<name>\w+)"
_DECLARATION = rf"{_HEAD}|(?:enum class|using) (?P<other>\w+)|(?:static )?constexpr \w+ (?=\w+ =)"
_DECLARATOR = r"([ *]+)(\w+)(?:\[([^\]]+)\])?"
_FIELDS = rf"(?P<type>[\w: ]+?(?:<.*>)?)(?P<declarators>{_DECLARATOR}(?:,{_DECLARATOR})*)"


class _Definition(NamedTuple):
    """What a name stands for. It is interpreted only if a layout depends on it."""

    text: str
    file: str
    scope: "_Scope"


_Scope = dict[str, list[_Definition]]


def read(source: str, name: str, macros: Mapping[str, int | str]) -> Record:
    """The layout of the struct `name`, as the file `source` sees it when compiled with `macros`."""
    at = _Definition(name, source, _scope(source, macros))
    if not isinstance(record := _type(at), Record):
        raise _unreadable(at, "it is not a struct")
    return record


def read_all(source: str) -> dict[str, Type | int]:
    """Every struct, enum and integer constant of a file that declares nothing else. Its headers' are left out."""
    return {
        name: _type(first._replace(text=name)) if first.text.startswith(("struct", "enum")) else _integer(first)
        for name, (first, *_) in _scope(source, {}).items()
        if first.file == source
    }


def _scope(source: str, macros: Mapping[str, int | str]) -> _Scope:
    scope: _Scope = {}
    scope.update({macro: [_Definition(str(value), source, scope)] for macro, value in macros.items()})
    for file, text in sources.read_with_headers(source).items():
        for declared, definition in _outer_definitions(text):
            scope.setdefault(declared, []).append(_Definition(definition, file, scope))
    return scope


def _unreadable(at: _Definition, reason: str = "see cukern/_cuda/declarations.py for what is supported") -> Exception:
    return ValueError(f"cannot read `{' '.join(at.text.partition('{')[0].split())}` in {at.file}: {reason}")


@cache
def _outer_definitions(text: str) -> list[tuple[str, str]]:
    """`_definitions` for a whole file. A struct's text runs to the end of the file, since finding its end is slow."""
    text = "\n" + re.sub(r"/(?:/.*|\*(?s:.*?)\*/)", "", text)  # without comments
    found: list[tuple[str, str]] = []
    for match in re.finditer(rf"\n(?:{_DECLARATION})", text):
        rest = text[match.start() + 1 :]
        found += [(match["name"], rest)] if match["name"] else _definitions(" ".join(rest.partition(";")[0].split()))
    return found


def _statements(text: str) -> Iterator[str]:
    """Splits at each outermost semicolon, and after the body of each method."""
    start = depth = 0
    for match in re.finditer(r"[{};]", text):
        mark = match[0]
        depth += (mark == "{") - (mark == "}")
        if depth == 0 and (mark == ";" or _ends_method(text[start : match.end()])):
            yield re.sub(r"^(public|private): ", "", " ".join(text[start : match.end()].rstrip(";").split()))
            start = match.end()


def _ends_method(text: str) -> bool:
    return _is_method(text) and text.count("(") == text.count(")")  # a default argument may have braces too


def _is_method(statement: str) -> bool:
    head = statement.partition("{")[0]
    return "CK_DEVICE" in head or "__device__" in head


def _definitions(statement: str) -> list[tuple[str, str]]:
    """The names of types and constants that a statement declares, each with the text that defines it."""
    if not (match := re.match(_DECLARATION, statement)):
        return []
    if statement.startswith("using"):
        return [(match["other"], statement.partition(" = ")[2])]
    if name := match["name"] or match["other"]:
        return [(name, statement)]
    return re.findall(r"(\w+) = ([^,]+)", statement)


def _look_up(name: str, at: _Definition) -> _Definition:
    found = at.scope.get(name, [])
    if len(found) != 1:
        raise _unreadable(at, f"{name} has {len(found)} definitions that can be read, and needs exactly one")
    return found[0]


def _integer(at: _Definition) -> int:
    text = re.sub(r"\b[A-Za-z_]\w*", lambda name: str(_integer(_look_up(name[0], at))), at.text)
    if not re.fullmatch(r"(?:0x[\da-f]+|[\d ()+*/-]|<<)+", text):
        raise _unreadable(at)
    return int(text if text.isdigit() else eval(text.replace("/", "//")))  # only digits and operators are left


def _type(at: _Definition) -> Type:
    text = at.text.removeprefix("const ")
    if code := _FORMATS.get(text):
        return Number(text, struct.calcsize(code), struct.calcsize(code), f"<{code}")
    if text.endswith("*"):
        return POINTER
    if match := re.fullmatch(r"enum class (\w+)(?: : (\w+))? \{([\w,= ]*)\}", text):
        base = _type(at._replace(text=match[2] or "int"))
        assert isinstance(base, Number)
        members, number = dict[str, int](), -1
        for member, value in re.findall(r"(\w+)(?: = (\w+))?", match[3]):
            members[member] = number = _integer(at._replace(text=value)) if value else number + 1
        return Enum(match[1], base.size, base.alignment, base.format, members)
    if not (match := re.fullmatch(r"(?:[a-z]\w*::)*(\w+)(?:<(.*)>)?", text)):
        raise _unreadable(at)
    definition = _look_up(match[1], at)
    if not re.match(_HEAD, definition.text):
        if match[2]:
            raise _unreadable(at, "it uses an alias template")
        return _type(definition)
    arguments = re.findall(r"(?:[^,<]|<<|<[^<>]*>)+", match[2] or "")
    return _record(definition, [at._replace(text=argument.strip()) for argument in arguments])


@cache
def _split_struct(text: str) -> tuple[re.Match[str] | None, list[str]]:
    """The head of the struct that `text` starts with, and the statements in it that are not methods."""
    head = re.fullmatch(_HEAD + r" \{(?P<body>.*)\}", next(_statements(f"{text};")))
    return head, [each for each in _statements(head["body"] if head else "") if each and not _is_method(each)]


def _record(at: _Definition, arguments: list[_Definition]) -> Record:
    head, statements = _split_struct(at.text)
    parameters = re.findall(r"\w+ (\w+)(?: = (\w+))?", head["parameters"] or "") if head else []
    arguments += [at._replace(text=default) for _, default in parameters[len(arguments) :] if default]
    if not head or len(parameters) != len(arguments):
        raise _unreadable(at)
    scope = at.scope | {name: [argument] for (name, _), argument in zip(parameters, arguments, strict=True)}
    fields: dict[str, Field] = {}
    size, alignment = 0, _integer(_Definition(head["alignment"] or "1", at.file, scope))
    for statement in statements:
        if definitions := _definitions(statement):
            scope.update({name: [_Definition(text, at.file, scope)] for name, text in definitions})
            if re.match(_HEAD, statement) and not statement.endswith("}"):
                raise _unreadable(_Definition(statement, at.file, scope))  # it declares a field as well
        elif not statement.startswith("static"):
            for name, kind in _fields(_Definition(statement, at.file, scope)):
                size = round_up(size, kind.alignment)
                fields[name] = Field(size, kind)
                size, alignment = size + kind.size, max(alignment, kind.alignment)
    if not fields:
        raise _unreadable(at, "it has no fields")
    return Record(head["name"], round_up(size, alignment), alignment, fields)


def _fields(at: _Definition) -> Iterator[tuple[str, Type]]:
    if not (match := re.fullmatch(_FIELDS, at.text)):
        raise _unreadable(at)
    for stars, name, length in re.findall(_DECLARATOR, match["declarators"]):
        kind = POINTER if "*" in stars else _type(at._replace(text=match["type"]))
        if length:
            count = _integer(at._replace(text=length))
            kind = Array(count * kind.size, kind.alignment, kind, count)
        yield name, kind
