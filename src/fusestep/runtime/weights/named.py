"""Updates that change only the entries that a sparse gradient names.

Where it can, a kernel picks just those rows. Otherwise it visits all, and keeps what the gradient marks.
"""

from collections.abc import Sequence

from ...formats.floats import read
from ...formats.state import Blocked, Codec, block_max
from ...rule import ir
from ...rule.ir import Level, Stores
from ...rule.maths import where
from ...rule.reductions import amax
from ...rule.trace import Trace
from ...rule.value import Value, convert


def obstacle(trace: Trace, rows_are_the_rules: bool) -> str | None:
    """Why the rule cannot run on some rows alone, if it cannot."""
    if trace.calls or trace.spans_weights:
        return "the rule needs whole matrices or all weights"
    for x in ir.walk(trace.roots):
        if x.level in (Level.COLUMN, Level.MATRIX) or (x.op == "reduce" and x.level != Level.ROW):
            return "the rule sums over all rows, as caution does"
        if x.level == Level.ROW and not rows_are_the_rules:
            return "the gradient's entries are not the rule's rows"
    return None


def is_named(g: Value) -> Value:
    return ~((g == 0) & (1 / g < 0))


def kept_elsewhere(named: Value, codec: Codec, new: Value) -> Value:
    """A slot's new value where the gradient names it."""
    if codec.slot.per not in ("element", "row"):
        return new
    return where(named if codec.slot.per == "element" else amax(named, "row") > 0, new, codec.decode())


def with_idle_blocks_kept(named: Value, codecs: Sequence[Codec], stores: Stores) -> Stores:
    """Encoded again at every step, an idle block's values would wander."""
    coded = {part.buffer for each in codecs if isinstance(each, Blocked) for part in each.parts}
    busy = block_max(convert(named, "i32")) > 0
    return tuple(
        (buffer, where(busy, Value(x), read(buffer))._node if buffer in coded else x) for buffer, x in stores
    )
