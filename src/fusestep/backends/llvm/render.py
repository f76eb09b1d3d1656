"""Renders a program as one function for each pass, and one more for each pass whose tiles have parts."""

from ...rule.ir import Level
from ...rule.lowering import lower
from ...rule.passes import Pass, Program
from .fp16 import lower_except_fp16
from .kernel import Combine, Variant
from .rows import Rows
from .strips import Strips
from .text import module
from .tiny_matrices import TinyMatrices


def function_names(program: Program) -> list[list[str]]:
    """For each pass, its function, then the one that combines its tiles if it needs one."""
    return [
        [f"pass{i}", f"combine{i}"] if pass_.level == Level.ELEMENT and pass_.reductions else [f"pass{i}"]
        for i, pass_ in enumerate(program.passes)
    ]


def _renderer(program: Program, pass_: Pass) -> type[Rows | TinyMatrices]:
    if program.lanes and pass_.level == Level.ELEMENT:
        return TinyMatrices
    return Strips if any(node.op == "block_max" for node in pass_.nodes) else Rows


def render(program: Program, variant: Variant) -> str:
    functions = []
    for pass_, (name, *combine) in zip(program.passes, function_names(program), strict=True):
        lowered = pass_.rewritten(lower_except_fp16 if variant.target.converts_fp16 else lower)
        functions.append(_renderer(program, pass_)(name, program, lowered, variant).render())
        functions += [Combine(each, program, pass_, variant).render() for each in combine]
    return module(functions)
