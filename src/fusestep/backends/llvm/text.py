"""Writes LLVM IR as text, and renders single IR operations.

Pointers are typed, which every supported llvmlite reads. No optimisation pass runs afterwards.
"""

import contextlib
import ctypes
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence

from ...rule.ir import DType, Node, squared_f32

TYPES = {
    "f32": "float",
    "f64": "double",
    "i32": "i32",
    "i64": "i64",
    "bool": "i1",
}
STORED = TYPES | {"bool": "i8", "i16": "i16", "u16": "i16", "i8": "i8", "u8": "i8", "u4": "i8"}

_FLOAT_OPS = {
    "add": "fadd",
    "sub": "fsub",
    "mul": "fmul",
    "div": "fdiv",
    "fmod": "frem",
    "neg": "fneg",
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "eq": "fcmp oeq",
    "ne": "fcmp une",
}
_INTEGER_OPS = {op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl")} | {
    "div": "udiv",
    "rem": "urem",
    "shr": "lshr",
    "sar": "ashr",
    "lt": "icmp slt",
    "le": "icmp sle",
    "eq": "icmp eq",
    "ne": "icmp ne",
}
_INTRINSICS = {op: op for op in ("sqrt", "exp", "log", "cos", "pow", "floor")} | {
    "abs": "fabs",
    "max": "smax",
    "min": "smin",
}
_LIBRARY_CALLS = ("tanh", "atan2")  # LLVM 14 has no intrinsic for these


def vector(scalar: str, width: int) -> str:
    return scalar if width == 1 else f"<{width} x {scalar}>"


def elements(scalar: str, items: Sequence[object]) -> str:
    return "<" + ", ".join(f"{scalar} {item}" for item in items) + ">"


def literal(number: float, dtype: DType, width: int = 1) -> str:
    if dtype[0] == "f":
        rounded = ctypes.c_float(number).value if dtype == "f32" else number
        text = "0x" + struct.pack(">d", rounded).hex()
    else:
        text = str(int(number))
    return text if width == 1 else elements(TYPES[dtype], [text] * width)


class Function:
    """One function's text. Each method that computes something returns its register."""

    def __init__(self, signature: str) -> None:
        self.declarations: set[str] = set()
        self._head = [f"define void {signature} #0 {{", "entry:"]
        self._lines: list[str] = []
        self._opaque_constants: dict[tuple[str, str], str] = {}
        self._names = 0
        self._block = "entry"

    def text(self) -> str:
        return "\n".join([*self._head, *self._lines, "ret void", "}"])

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def let(self, instruction: str) -> str:
        register = "%" + self._name()
        self.do(f"{register} = {instruction}")
        return register

    def local(self, kind: str) -> str:
        register = "%" + self._name()
        self._head.append(f"{register} = alloca {kind}")
        return register

    def zeros(self, scalar: str, count: int) -> str:
        """Room on the stack, cleared when the function starts."""
        kind, register = vector(scalar, count), "%" + self._name()
        local = self.local(kind)
        self._head += [
            f"store {kind} zeroinitializer, {kind}* {local}",
            f"{register} = bitcast {kind}* {local} to {scalar}*",
        ]
        return register

    def opaque_constant(self, kind: str, constant: str) -> str:
        """A constant that is hidden from LLVM, which would otherwise pick slower instructions for it."""
        if (kind, constant) not in self._opaque_constants:
            local, register = self.local(kind), "%" + self._name()
            self._head += [
                f"store {kind} {constant}, {kind}* {local}",
                f"{register} = load volatile {kind}, {kind}* {local}",
            ]
            self._opaque_constants[kind, constant] = register
        return self._opaque_constants[kind, constant]

    def stack_array(self, dtype: DType, count: int) -> str:
        """Room on the stack for `count` values, which `put` and `take` store and load as vectors."""
        kind, register = f"[{count} x {STORED[dtype]}]", "%" + self._name()
        self._head.append(
            f"{register} = bitcast {kind}* {self.local(kind + ', align 64')} to {STORED[dtype]}*"
        )
        return register

    def put(self, dtype: DType, array: str, place: str | int, x: str, width: int) -> None:
        scalar = STORED[dtype]
        x = self.let(f"sext {vector('i1', width)} {x} to {vector(scalar, width)}") if dtype == "bool" else x
        self.store(scalar, self.at(scalar, array, self.index("mul", place, width)), x, width)

    def take(self, dtype: DType, array: str, place: str | int, width: int) -> str:
        scalar = STORED[dtype]
        x = self.load(scalar, self.at(scalar, array, self.index("mul", place, width)), width)
        return self.let(f"icmp slt {vector(scalar, width)} {x}, zeroinitializer") if dtype == "bool" else x

    def call(self, name: str, result: str, *args: tuple[str, str]) -> str:
        """Calls one of LLVM's intrinsics."""
        return self.call_external(f"llvm.{name}", result, *args)

    def call_external(self, name: str, result: str, *args: tuple[str, str]) -> str:
        self.declarations.add(f"declare {result} @{name}({', '.join(kind for kind, _ in args)})")
        instruction = f"call {result} @{name}({', '.join(f'{kind} {x}' for kind, x in args)})"
        if result != "void":
            return self.let(instruction)
        self.do(instruction)
        return ""

    def _library_call(self, op: str, dtype: DType, args: list[str], width: int) -> str:
        """A function of the C library, lane by lane."""
        scalar, name = TYPES[dtype], op + ("f" if dtype == "f32" else "")
        if width == 1:
            return self.call_external(name, scalar, *((scalar, x) for x in args))
        kind = vector(scalar, width)
        lanes = ([self.let(f"extractelement {kind} {x}, i32 {i}") for x in args] for i in range(width))
        return self.assemble(scalar, [self._library_call(op, dtype, each, 1) for each in lanes])

    def assemble(self, scalar: str, lanes: Sequence[str]) -> str:
        kind, result = vector(scalar, len(lanes)), "undef"
        for i, lane in enumerate(lanes):
            result = self.let(f"insertelement {kind} {result}, {scalar} {lane}, i32 {i}")
        return result

    def prefetch(self, pointer: str, soon: bool = True) -> None:
        """Prefetches into the L1 cache if the data is needed `soon`, and otherwise into L2."""
        to_read, locality, of_data = ("i32", "0"), ("i32", "3" if soon else "2"), ("i32", "1")
        self.call("prefetch.p0i8", "void", ("i8*", pointer), to_read, locality, of_data)

    def index(self, op: str, x: str | int, y: str | int) -> str:
        """Arithmetic on i64."""
        if op in ("smin", "smax"):
            return self.call(f"{op}.i64", "i64", ("i64", str(x)), ("i64", str(y)))
        if (op, str(y)) in (("add", "0"), ("mul", "1")):
            return str(x)
        return self.let(f"{op} i64 {x}, {y}")

    def at(self, scalar: str, pointer: str, offset: str | int) -> str:
        return self.let(f"getelementptr {scalar}, {scalar}* {pointer}, i64 {offset}")

    def load(self, scalar: str, pointer: str, width: int = 1) -> str:
        kind = vector(scalar, width)
        return self.let(f"load {kind}, {kind}* {self._retype(scalar, pointer, width)}, align 1")

    def store(self, scalar: str, pointer: str, x: str, width: int = 1, alone: bool = False) -> None:
        """`alone` keeps LLVM from spending a shuffle to join it with its neighbour."""
        kind, store = vector(scalar, width), "store volatile" if alone else "store"
        self.do(f"{store} {kind} {x}, {kind}* {self._retype(scalar, pointer, width)}, align 1")

    def _retype(self, scalar: str, pointer: str, width: int) -> str:
        return pointer if width == 1 else self.let(f"bitcast {scalar}* {pointer} to {vector(scalar, width)}*")

    def shuffle(self, scalar: str, width: int, x: str, y: str, lanes: Sequence[int]) -> str:
        kind = vector(scalar, width)
        return self.let(
            f"shufflevector {kind} {x}, {kind} {y}, <{len(lanes)} x i32> {elements('i32', lanes)}"
        )

    def join(self, scalar: str, width: int, vectors: Sequence[str]) -> str:
        """One vector of a power of two of them."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors, width = (
                [self.shuffle(scalar, width, *each, range(2 * width)) for each in pairs],
                2 * width,
            )
        return vectors[0]

    def pieces(self, scalar: str, width: int, x: str, size: int) -> list[str]:
        return [self.shuffle(scalar, width, x, "undef", range(i, i + size)) for i in range(0, width, size)]

    def splat(self, scalar: str, x: str, width: int) -> str:
        if width == 1:
            return x
        first = self.let(f"insertelement {vector(scalar, width)} undef, {scalar} {x}, i32 0")
        return self.shuffle(scalar, width, first, "undef", [0] * width)

    @contextlib.contextmanager
    def when(self, condition: str) -> Iterator[None]:
        body, done = self._name(), self._name()
        self.do(f"br i1 {condition}, label %{body}, label %{done}")
        self._label(body)
        yield
        self.do(f"br label %{done}")
        self._label(done)

    def return_unless(self, condition: str) -> None:
        leave, stay = self._name(), self._name()
        self.do(f"br i1 {condition}, label %{stay}, label %{leave}")
        self._label(leave)
        self.do("ret void")
        self._label(stay)

    def _label(self, name: str) -> None:
        self.do(f"{name}:")
        self._block = name

    @contextlib.contextmanager
    def loop(
        self, start: str | int, stop: str | int, stride: int = 1, carried: list[tuple[str, str]] | None = None
    ) -> Iterator[str]:
        """A counted loop. `carried` holds (type, value) pairs that the body replaces each time."""
        if isinstance(start, int) and isinstance(stop, int) and start < stop <= start + stride:
            yield str(start)
            return
        carried = carried if carried is not None else []
        head, body, done = self._name(), self._name(), self._name()
        before, initial = self._block, [("i64", str(start)), *carried]
        self.do(f"br label %{head}")
        self._label(head)
        phis, first_phi = [self.let("") for _ in initial], len(self._lines) - len(initial)
        self.do(f"br i1 {self.let(f'icmp slt i64 {phis[0]}, {stop}')}, label %{body}, label %{done}")
        self._label(body)
        current = [(kind, phi) for (kind, _), phi in zip(carried, phis[1:], strict=True)]
        carried[:] = current
        yield phis[0]
        following = [self.let(f"add nsw i64 {phis[0]}, {stride}"), *(x for _, x in carried)]
        for i, ((kind, first), later) in enumerate(zip(initial, following, strict=True)):
            self._lines[first_phi + i] += f"phi {kind} [{first}, %{before}], [{later}, %{self._block}]"
        self.do(f"br label %{head}")
        self._label(done)
        carried[:] = current

    @contextlib.contextmanager
    def loop_with_any_stride(self, stop: str) -> Iterator[tuple[str, Callable[[str], None]]]:
        """A loop from 0. Its body gets the index, and a function that advances it by a stride."""
        head, body, done = self._name(), self._name(), self._name()
        counter = self.zeros("i64", 1)
        self.do(f"br label %{head}")
        self._label(head)
        index = self.load("i64", counter)
        self.do(f"br i1 {self.let(f'icmp slt i64 {index}, {stop}')}, label %{body}, label %{done}")
        self._label(body)
        yield index, lambda stride: self.store("i64", counter, self.index("add", index, stride))
        self.do(f"br label %{head}")
        self._label(done)

    def combine(self, op: str, dtype: DType, width: int, x: str, y: str, fuse: bool = False) -> str:
        """One step of a reduction. `fuse` is only for terms that are exact products.

        On Arm, LLVM fuses an add that is marked `contract` with any product, marked or not.
        """
        kind, mask = vector(TYPES[dtype], width), vector("i1", width)
        if op == "sum":
            return self.let(f"{'fadd contract' if fuse else 'fadd'} {kind} {x}, {y}")
        if dtype == "i32":
            return self.call(f"smax.v{width}i32", kind, (kind, x), (kind, y))
        keep = self.let(
            f"or {mask} {self.let(f'fcmp ogt {kind} {x}, {y}')}, {self.let(f'fcmp uno {kind} {x}, {x}')}"
        )
        return self.let(f"select {mask} {keep}, {kind} {x}, {kind} {y}")

    def halve(self, op: str, dtype: DType, width: int, x: str, lanes: int, fuse: bool = False) -> str:
        """Reduces a vector to at most `lanes`, which is 2 or more."""
        scalar = TYPES[dtype]
        while width > lanes:
            half = width // 2
            halves = [self.shuffle(scalar, width, x, "undef", range(i, i + half)) for i in (0, half)]
            x, width = self.combine(op, dtype, half, halves[0], halves[1], fuse), half
        return x

    def fold(self, op: str, dtype: DType, width: int, x: str) -> str:
        """Reduces a vector's lanes to one f64."""
        scalar, x = TYPES[dtype], self.halve(op, dtype, width, x, 2)
        if width > 1:
            a, b = (self.let(f"extractelement <2 x {scalar}> {x}, i32 {i}") for i in (0, 1))
            x = self.combine(op, dtype, 1, a, b)
        return self.cast(x, dtype, "f64", 1)

    def cast(self, x: str, source: DType, target: DType, width: int) -> str:
        if source == target:
            return x
        if source[0] == target[0]:
            widen = target > source
            op = ("fpext" if widen else "fptrunc") if source[0] == "f" else ("sext" if widen else "trunc")
        else:
            op = {"fi": "fptosi", "if": "sitofp", "bf": "uitofp", "bi": "zext"}[source[0] + target[0]]
        kind = vector(TYPES[target], width)
        x = self.let(f"{op} {vector(TYPES[source], width)} {x} to {kind}")
        return self.let(f"freeze {kind} {x}") if op == "fptosi" else x

    def operation(self, node: Node, args: list[str], width: int) -> str:
        """An operation whose arguments all have `width` lanes."""
        source = node.args[-1].dtype
        kind = vector(TYPES[source], width)
        if node.op == "cast":
            return self.cast(args[0], source, node.dtype, width)
        if node.op == "bitcast":
            return self.let(f"bitcast {kind} {args[0]} to {vector(TYPES[node.dtype], width)}")
        if node.op == "from_fp16":
            codes = self.let(f"trunc {kind} {args[0]} to {vector('i16', width)}")
            halves = self.let(f"bitcast {vector('i16', width)} {codes} to {vector('half', width)}")
            return self.let(f"fpext {vector('half', width)} {halves} to {vector('float', width)}")
        if node.op == "to_fp16":
            halves = self.let(f"fptrunc {kind} {args[0]} to {vector('half', width)}")
            codes = self.let(f"bitcast {vector('half', width)} {halves} to {vector('i16', width)}")
            return self.let(f"zext {vector('i16', width)} {codes} to {vector('i32', width)}")
        if node.op == "select":
            return self.let(f"select {vector('i1', width)} {args[0]}, {kind} {args[1]}, {kind} {args[2]}")
        if squared_f32(node):  # LLVM may fuse it with a reduction's add, which changes no bit
            return self.let(f"fmul contract {kind} {', '.join(args)}")
        if node.op in _LIBRARY_CALLS:
            return self._library_call(node.op, source, args, width)
        if node.op in _INTRINSICS:
            suffix = source if width == 1 else f"v{width}{source}"
            return self.call(f"{_INTRINSICS[node.op]}.{suffix}", kind, *((kind, x) for x in args))
        return self.let(
            f"{(_FLOAT_OPS if source[0] == 'f' else _INTEGER_OPS)[node.op]} {kind} {', '.join(args)}"
        )


def module(functions: Iterable[Function]) -> str:
    functions = list(functions)
    declarations = sorted({line for each in functions for line in each.declarations})
    attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
    return "\n".join([*(each.text() for each in functions), *declarations, attributes])
