"""The reference backend: each pass as torch operations. It is the oracle, and it serves any device."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..rule.ir import AXES, BLOCK_SIZE, PICKED, Buffer, Level, Node
from ..rule.lowering import lowered
from ..rule.passes import Pass, Reduction
from .job import BEGUN, FINISHED, Job, Memory, passes_of
from .torch_ops import DTYPES, FUNCTIONS, dtype_of

_OPS: dict[str, Callable[..., Tensor]] = FUNCTIONS | {
    # On the CPU, torch's fp32 square root can be off in the last bit, and the kernels' is exact.
    "sqrt": lambda x: x.double().sqrt().to(x.dtype) if x.is_cpu else x.sqrt(),
    # On the CPU, torch's fp32 remainder is NaN where the quotient overflows.
    "fmod": lambda x, y: x.double().fmod(y.double()).to(x.dtype) if x.is_cpu else x.fmod(y),
    "div": lambda x, y: x / y if x.is_floating_point() else x // y,
}


def widest_float(device: torch.device) -> torch.dtype:
    """float64, where the device has it."""
    if device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64:
        return torch.float32
    return torch.float32 if device.type in ("mps", "npu") else torch.float64


def _blocks(x: Tensor) -> Tensor:
    x = pad(x, (0, -x.shape[2] % BLOCK_SIZE))
    return torch.unflatten(x, 2, (x.shape[2] // BLOCK_SIZE, BLOCK_SIZE))


class _Interpreter:
    """One job. Values are 3-D tensors that broadcast; a block's value is repeated for each lane."""

    def __init__(self, job: Job, device: torch.device) -> None:
        self.job = job
        self.device = device
        self.widest = widest_float(device)
        self.scratch: dict[Buffer, Tensor] = {}

    def run(self, pass_: Pass, tensors: list[Tensor], before_writing: Callable[[], None]) -> None:
        values: dict[Node, Tensor] = {}
        uses = Counter(arg for node in pass_.nodes for arg in node.args)
        uses.update(pass_.roots)
        for node in pass_.nodes:
            args = [values[arg] for arg in node.args]
            values[node] = self.load(node.attr, tensors) if node.op == "load" else self.compute(node, args)
            uses.subtract(node.args)
            for arg in node.args:
                if not uses[arg]:
                    values.pop(arg, None)
        for each in pass_.reductions:
            self.store(each.result, self.reduce(pass_, each, values[each.value]), tensors)
        for buffer, node in pass_.stores:
            if buffer in self.job.program.tensors:
                before_writing()
            self.store(buffer, values[node], tensors)

    def compute(self, node: Node, args: list[Tensor]) -> Tensor:
        dtype = dtype_of(node.dtype, self.widest)
        match node.op:
            case "const" | "fact":
                number = node.attr if node.op == "const" else self.job.facts[node.attr]
                exact = torch.tensor(number, dtype=torch.float64 if dtype.is_floating_point else dtype)
                return exact.to(dtype).to(self.device).view(1, 1, 1)
            case "lane":
                columns = torch.arange(self.job.extents[2], dtype=dtype, device=self.device)
                return columns[None, None] % BLOCK_SIZE
            case "start":
                index = torch.arange(self.job.size(Level.ELEMENT), device=self.device).view(self.job.extents)
                return index - index[:1, :1] % BLOCK_SIZE
            case "cast":
                return args[0].to(dtype)
            case "bitcast":
                return args[0].view(dtype)
            case "shr":
                count, width = node.args[1].attr, dtype.itemsize * 8
                return (args[0] >> count) & ((1 << width - count) - 1) if count else args[0]
            case "block_max":
                return self.to_lanes(_blocks(args[0].expand(self.job.extents)).amax(3))
        return _OPS[node.op](*args)

    def to_lanes(self, x: Tensor) -> Tensor:
        return x.repeat_interleave(BLOCK_SIZE, 2)[..., : self.job.extents[2]]

    def reduce(self, pass_: Pass, reduction: Reduction, x: Tensor) -> Tensor:
        x = x.expand(self.job.shape(pass_.level))
        dims = [i for i, axis in enumerate(AXES) if not axis & reduction.result.level]
        if reduction.op == "sum":
            return x.sum(dims, keepdim=True, dtype=self.widest)
        return x.amax(dims, keepdim=True) if x.numel() else x.new_full((1, 1, 1), -torch.inf)

    def operand(self, buffer: Buffer, tensors: list[Tensor]) -> Tensor:
        tensor = self.job.tensor(buffer, tensors).data  # the runtime counts versions itself
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        return tensor.view(DTYPES[buffer.storage]) if buffer.storage != buffer.dtype else tensor

    def load(self, buffer: Buffer, tensors: list[Tensor]) -> Tensor:
        if buffer.role == "scratch":
            return self.scratch[buffer]
        x = self.operand(buffer, tensors)
        if self.job.program.is_picked(buffer):
            index = self.operand(PICKED, tensors).to(x.device)
            x = self.job.rows_of(buffer, x)[index.clamp(min=0)].masked_fill(index[:, None] < 0, 0)
        x = x.to(self.device, dtype_of(buffer.dtype, self.widest), copy=True)
        if buffer.storage == "u4":
            x = x.reshape(*self.job.shape(Level.BLOCK), BLOCK_SIZE // 2)
            return torch.cat([x & 15, x >> 4], 3).flatten(2)[..., : self.job.extents[2]]
        x = x.reshape(self.job.shape(buffer.level))
        if buffer.storage == "u16":
            x = x & 0xFFFF
        return self.to_lanes(x) if buffer.level == Level.BLOCK else x

    def store(self, buffer: Buffer, x: Tensor, tensors: list[Tensor]) -> None:
        if buffer.role == "scratch":
            self.scratch[buffer] = x
            return
        x = x.expand(self.job.shape(Level.ELEMENT if buffer.level == Level.BLOCK else buffer.level))
        if buffer.level == Level.BLOCK:
            x = x[..., ::BLOCK_SIZE]
        if buffer.storage == "u4":
            low, high = _blocks(x & 15).chunk(2, 3)
            x = low | (high << 4)
        target = self.operand(buffer, tensors)
        if self.job.program.is_picked(buffer):
            index, x = self.operand(PICKED, tensors).to(target.device), x.to(target.device)
            self.job.rows_of(buffer, target)[index[index >= 0]] = x.flatten(2)[0, index >= 0].to(target.dtype)
        else:
            target.copy_(x.reshape(target.shape))


class Launcher:
    atomic = False

    def __init__(self, jobs: Sequence[Job], device: torch.device) -> None:
        self._interpreters = [_Interpreter(job, device) for job in jobs]

    def run(self, memory: Memory, phase: int | None) -> None:
        if memory.skip is not None and memory.skip:
            return
        for count, each in enumerate(self._interpreters, 1):
            program, begin = each.job.program, functools.partial(memory.progress.__setitem__, BEGUN, count)
            if not each.job.is_absent(memory):
                for index in passes_of(program, phase):
                    each.run(lowered(program.passes[index]), memory.tensors, begin)
            memory.progress[FINISHED] = count
