"""Rewrites integer arithmetic into forms that assemble to fewer instructions. No bit of a result changes.

The op "hide" is its argument, kept from LLVM, which would undo these forms. It exists only here, as do the
other ops that are named after functions of `intrinsics.py`.
`benchmarks/instructions.py` shows what each is worth.
"""

from collections.abc import Callable

from ...rule import ir
from ...rule.ir import Level, Node
from ...rule.passes import Pass


def rewritten(pass_: Pass) -> Pass:
    """The pass in cheaper forms. It must be lowered, and have no reductions."""
    pass_ = _mapped(_rounded_once(pass_), _cheaper_form)
    shared = _sharing_registers(pass_)
    return _mapped(pass_, lambda x: shared.get(x, x))


def magnitude_of(x: Node) -> Node | None:
    """The float whose bits without the sign are `x`, if there is one."""
    match x:
        case Node(op="and", args=(Node(op="bitcast", args=(real,)), Node(op="const", attr=0x7FFF_FFFF))):
            return real if real.dtype == "f32" else None
    return None


def _bit_width(x: Node) -> int:
    """How many of an i32's low bits may be set."""
    if x.op in ("and", "xor"):
        return (min if x.op == "and" else max)(map(_bit_width, x.args))
    if x.op == "const" and x.attr >= 0:
        return int(x.attr.bit_length())
    return 32 - x.args[1].attr if x.op == "shr" else 32


def _mapped(pass_: Pass, rule: Callable[[Node], Node]) -> Pass:
    """Applies `rule` to the operations on an i32 for each element."""
    return pass_.rewritten(
        lambda x: rule(x) if x.level == Level.ELEMENT and x.args and x.args[-1].dtype == "i32" else x
    )


def _op(op: str, *args: Node | int) -> Node:
    nodes = (x if isinstance(x, Node) else ir.const(x, "i32") for x in args)
    return ir.node(op, *nodes)


def _is_coarse(*nodes: Node) -> bool:
    return all(x.level != Level.ELEMENT for x in nodes)


def _rounded_once(pass_: Pass) -> Pass:
    """Takes a word's second byte from word + 0x8000, if the pass has that. Packing undoes the flipped bit."""
    stores = []
    for buffer, x in pass_.stores:
        if buffer.storage == "i8" and x.op == "shr" and x.args[1].attr == 8:
            rounded = _op("add", x.args[0], 0x8000)
            x = _op("shr", _op("xor", rounded, 0x8000), 8) if rounded in pass_.nodes else x
        stores.append((buffer, x))
    return Pass(pass_.level, tuple(stores))


def _cheaper_form(x: Node) -> Node:
    match x.op, x.args:
        case "add" | "sub", (a, Node(op="const", attr=0)):
            return a
        case "sub", (a, b) if _is_coarse(b) and b.op != "const":
            # An addition merges with a maximum after it.
            return _op("add", a, _op("hide", _op("sub", 0, b)))
        case "add", (a, Node(op="select", args=(condition, b, Node(op="const", attr=0)))):
            # One predicated addition.
            return _op("select", condition, _op("hide", _op("add", a, b)), a)
        case "add", (
            Node(op="add", args=(a, Node(op="shr", args=(_, count)) as b)),
            Node(op="const", attr=number),
        ) if number > 0 and number % 2 ** _bit_width(b) == 0:
            # A shift of two words merges with the addition after it.
            return _op("add", a, _op("shift_pair", b.args[0], number >> 32 - count.attr, count))
        case "max", (Node(op="add", args=(a, b)), c) if _is_coarse(b):
            # The assembler merges the two only if they are next to each other.
            return _op("add_max", a, b, c)
        case "select", (Node(op="eq", args=(a, Node(op="const", attr=0) as zero)) as condition, b, c) if (
            b is zero
        ):
            # The last instruction of `c` is predicated, and works in place.
            return _op("select", condition, _op("hide", a), c)
        case "select", (condition, a, Node(op="add", args=(b, _)) as total) if b is a:
            # A predicated addition in place. LLVM would select between the addend and zero.
            return _op("select", condition, a, _op("hide", total))
        case "shl", (a, Node(op="add", args=(bit, Node(op="const", attr=count)))) if _bit_width(bit) == 1:
            # A product merges with the addition after it, and a shift by a variable does not.
            factor = _op("add", _op("mul", _op("hide", bit), 1 << count), 1 << count)
            return _op("mul", a, _op("hide", factor))
        case "min", (a, Node(op="const", attr=1)) if _bit_width(a) < 32:
            # LLVM would compare and select.
            return _op("unsigned_min", a, _op("hide", 1))
        case "shr", (
            Node(op="add", args=(Node(op="min", args=(a, Node(op="const") as limit)), b)),
            count,
        ) if (
            _bit_width(a) < 32
            and _bit_width(limit) < 32
            and _bit_width(b) <= count.attr
            and limit.attr % 2**count.attr == 0
        ):
            # What `b` adds to the limit is shifted out. An addition merges with a minimum after it.
            return _op("shr", _op("add_unsigned_min", a, b, limit), count)
    return x


def _hoisted(x: Node) -> Node:
    """One operand of an xor, hidden so that LLVM does not move its last instructions into the loop."""
    if x.level == Level.LANE_AXIS:
        # The same value as a subtraction. If it ended in an xor, both operands would stay in registers.
        x = _op("sub", _op("hide", _op("or", x, 0x5555)), _op("hide", _op("and", _op("xor", x, -1), 0x5555)))
    return _op("hide", x) if _is_coarse(x) else x


def _sharing_registers(pass_: Pass) -> dict[Node, Node]:
    """Packs two loop-invariant operands of xors, which each lane keeps in registers, into one register.

    Taking them apart is free: the mask merges with the xor, and the shift with an addition after it.
    """
    xors = [x for x in pass_.nodes if x.op == "xor" and x.dtype == "i32" and x.level == Level.ELEMENT]
    xors = [x for x in xors if Level.LANE_AXIS in (x.args[0].level, x.args[1].level)]
    new = {x: _op("xor", *map(_hoisted, x.args)) for x in xors}
    xors = [x for x in xors if x.args[1].level == Level.LANE_AXIS and _is_coarse(x.args[0])]
    xors.sort(key=_bit_width)
    if len(xors) > 1 and _bit_width(xors[0]) + _bit_width(xors[1]) <= 32:
        high, low = xors[:2]
        shift = 32 - _bit_width(high)
        lanes = _op("hide", _op("or", low.args[1], _op("shl", high.args[1], shift)))
        blocks = _op("hide", _op("shl", high.args[0], shift))
        new[low] = _op("and", _op("xor", _op("hide", low.args[0]), lanes), (1 << shift) - 1)
        new[high] = _op("shr", _op("xor", blocks, lanes), shift)
    return new
