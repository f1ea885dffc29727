"""Writes a program as a CUDA functor, for kernels/elementwise/elementwise.cu or kernels/rows/fused.cu to include.

The text holds only the program's structure. Users' numbers are inputs, and their names are never seen. In both kernels
the outputs are the operands 0, 1, ..., and the inputs follow.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from cukern._base import BOOL, DType, compute_dtype, float_name
from cukern._expr.graph import Node, Program, ordered
from cukern._expr.ops import OPS
from cukern._expr.passes import Pass, schedule, total_bytes
from cukern._expr.to_numpy import identity

_INLINED = {"divmod": "inlined_divmod"}


def elementwise(programs: Sequence[Program]) -> str:
    """One program with no reduction; or several with the same dtypes, among which the kernel chooses as it runs."""
    inputs, outputs = programs[0].inputs, programs[0].outputs
    lines = [f"const auto x{x.key} = io.input<{type_name(x.dtype)}>({len(outputs) + x.key});" for x in inputs]
    lines += [f"Values<{type_name(y.dtype)}, N> y{k};" for k, y in enumerate(outputs)]
    cases = []
    for number, program in enumerate(programs):
        names = _names(program)
        results = (f"y{k}[i] = {names[y]};" for k, y in enumerate(program.outputs))
        loop = _each_element([*_statements(program.nodes, names), *results])
        cases += (
            loop
            if len(programs) == 1
            else block(f"case {number}: {{" if number else "default: {", [*loop, "break;"], "}")
        )
    lines += cases if len(programs) == 1 else block("switch (io.op) {", cases, "}")
    lines += [f"io.output({k}, y{k});" for k in range(len(outputs))]
    return "\n".join(block("CK_DEVICE void functor(const LoadedVector& io) {", lines, "}\n"))


def by_rows(program: Program, in_rows: tuple[bool, ...]) -> str:
    """`in_rows` is as for `passes.schedule`. The values that a pass keeps are further operands, after the inputs."""
    count, names, known = len(program.outputs), _names(program), set[Node]()
    passes, varying, kept = schedule(program, in_rows)
    operands = {x: count + x.key for x in program.inputs} | {x: len(in_rows) + i for i, x in enumerate(kept)}

    def once_for_the_row(targets: Iterable[Node]) -> Iterator[str]:
        for node in ordered(targets, known.__contains__):
            if node not in varying:
                known.add(node)
                value = (
                    f"row.value<{type_name(node.dtype)}, {operands[node]}>()"
                    if node in operands
                    else expression(node, names)
                )
                yield f"const {type_name(node.dtype)} {names[node]} = {value};"

    def for_each_vector(number: int, each: Pass) -> list[str]:
        computed = [x for x in each.computed if x.op != "input"]
        used = dict.fromkeys([*(x for node in computed for x in node.args), *each.targets])
        loads = [x for x in used if x in varying and x not in computed]
        stores = [(operands[x], x) for x in kept if kept[x] == number]
        stores += [(k, y) for k, y in enumerate(program.outputs) if each.outputs and in_rows[k]]
        terms = ", ".join(names[x.args[0]] for x in each.reductions)
        element = [
            *(f"const {type_name(x.dtype)} {names[x]} = x{operands[x]}[i];" for x in loads),
            *_statements(computed, names),
            *(f"y{k}[i] = {names[y]};" for k, y in stores),
            *[f"if (at.span.has(i)) totals.merge({{{terms}}});"] * bool(terms),
        ]
        return [
            *(f"const auto x{operands[x]} = row.load<{type_name(x.dtype)}, {operands[x]}>(at);" for x in loads),
            *(f"Values<{type_name(y.dtype)}, N> y{k};" for k, y in stores),
            *_each_element(element),
            *(f"row.store<{k}>(at, is_whole, y{k});" for k, _ in stores),
        ]

    structs, lines = [], list(once_for_the_row(program.inputs))
    for n, each in enumerate(passes):
        lines += once_for_the_row(each.targets)
        head, stores = "[&](const Vector& at, bool is_whole", str(bool(each.outputs)).lower()
        if not each.reductions:
            lines += block(f"row.for_each_vector(true, {head}) {{", for_each_vector(n, each), "});")
            continue
        structs += _totals(f"Totals{n}", each.reductions, names)
        head = f"const auto totals{n} = row.reduce<Totals{n}>({n}, {stores}, {head}, Totals{n}& totals) {{"
        lines += [*block(head, for_each_vector(n, each), "});"), f"if (row.ends_at({n})) return;"]
        lines += [f"const {type_name(x.dtype)} {names[x]} = totals{n}.{names[x]};" for x in each.reductions]
        known.update(each.reductions)
    per_row = [(k, y) for k, y in enumerate(program.outputs) if not in_rows[k]]
    lines += [*once_for_the_row(y for _, y in per_row), *(f"row.store<{k}>({names[y]});" for k, y in per_row)]
    return "\n".join([*structs, *block("CK_DEVICE void functor(Row& row) {", lines, "}\n")])


def _totals(name: str, reductions: list[Node], names: dict[Node, str]) -> list[str]:
    """A struct with the running value of each reduction of a stage."""
    members = [f"{type_name(x.dtype)} {names[x]} = {_literal(identity(x), x.dtype)};" for x in reductions]
    merges = [f"{names[x]} = {_call(x.key, x.dtype, [names[x], f'other.{names[x]}'])};" for x in reductions]
    merge = block(f"CK_DEVICE void merge(const {name}& other) {{", merges, "}")
    return block(f"struct alignas({total_bytes(reductions[0])}) {name} {{", members + merge, "};")


def _names(program: Program) -> dict[Node, str]:
    return {node: f"v{i}" for i, node in enumerate(program.nodes)}


def type_name(dtype: DType) -> str:
    return "bool" if dtype == BOOL else compute_dtype(dtype).name


def _statements(nodes: Iterable[Node], names: dict[Node, str]) -> Iterator[str]:
    return (f"const {type_name(node.dtype)} {names[node]} = {expression(node, names)};" for node in nodes)


def expression(node: Node, names: dict[Node, str], *, inlined: bool = False) -> str:
    """With `inlined`, even long and rare functions are not left as calls."""
    args = [names[x] for x in node.args]
    if node.op == "input":
        return f"x{node.key}[i]"
    if node.op == "literal":
        return _literal(node.key, node.dtype)
    if node.op not in ("cast", "convert"):
        return _call(node.op, node.args[0].dtype, args, inlined)
    if node.dtype == BOOL:
        return f"{args[0]} != 0"
    rounds = node.op == "cast" and node.dtype != compute_dtype(node.dtype)
    return f"widen(convert<{node.dtype.name}>({args[0]}))" if rounds else f"convert<{type_name(node.dtype)}>({args[0]})"


def _call(op: str, dtype: DType, args: list[str], inlined: bool = False) -> str:
    text = OPS[op].cuda
    precision = "float16" if dtype.itemsize == 2 else dtype.name
    words = dict(zip(OPS[op].names, args, strict=True), M=f"Math<{precision}>") | (_INLINED if inlined else {})
    text = text if isinstance(text, str) else text[not float_name(dtype)]
    return re.sub(r"\w+", lambda word: words.get(word[0], word[0]), text)


def _literal(value: float, dtype: DType) -> str:
    if not float_name(dtype):
        return f"{type_name(dtype)}({int(value) % 2**64}ull)"
    return f"{type_name(dtype)}({float(value)!r})" if math.isfinite(value) else "-" * (value < 0) + "infinity()"


def _each_element(lines: list[str]) -> list[str]:
    return ["#pragma unroll", *block("for (int i = 0; i < N; ++i) {", lines, "}")]


def block(head: str, lines: Iterable[str], tail: str) -> list[str]:
    return [head, *(f"  {line}" for line in lines), tail]
