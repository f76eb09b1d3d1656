"""Every private API of torch that we use, and nothing else does.

Each is looked up when its feature first needs it. If a version of torch lacks one, only that feature
fails, and says why. docs/reference/platforms.md lists the versions that they were checked on.
"""

import contextlib
import ctypes
import functools
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Tensor = TypeVar("_Tensor", bound=Tensor)
_MISSING: Any = object()
_SHARDING, _BACKWARD = "Stepping DTensors", "step_in_backward()"
_DECORATE, _SCALER = "fusestep.amp.decorate()", "fusestep.amp.GradScaler"


def lack(name: str, feature: str) -> str:
    return f"{feature} needs {name}, which torch {torch.__version__} lacks. Use a torch from 2.6 to 2.16"


@functools.cache
def _imported(path: str, feature: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(lack(path.replace(":", "."), feature)) from error


def _attribute(owner: object, name: str, feature: str) -> Any:
    value = getattr(owner, name, _MISSING)
    if value is _MISSING:
        raise RuntimeError(lack(f"{type(owner).__name__}.{name}", feature))
    return value


def caller_variables(functions: Iterable[Any], *names: str) -> tuple[Any, list[Any]] | None:
    """The innermost of torch's `functions` that this thread is in, and the values of its variables `names`.

    This is the only code that looks up the stack. It serves where torch calls an optimizer without telling it
    what it must know: Distributed Checkpoint's options, and the ranks of a ZeroRedundancyOptimizer.
    """
    by_code = {inspect.unwrap(function).__code__: function for function in functions}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (function := by_code.get(frame.f_code)) is not None:
            for name in set(names) - {*frame.f_code.co_varnames, *frame.f_code.co_cellvars}:
                raise RuntimeError(lack(f"the variable {name} in {function.__qualname__}", "fusestep"))
            return function, [frame.f_locals.get(name) for name in names]
    return None


# The plain step. It has a public way around each of these.


def outside_compiled_graphs(function: _Function) -> _Function:
    """`torch.compiler.disable`, but without importing the compiler along with fusestep."""
    wrapped: _Function = getattr(torch, "_disable_dynamo", torch.compiler.disable)(function)
    return wrapped


class OptimizerBase(torch.optim.Optimizer):
    """torch wraps each class's own `step` to call the hooks, so a subclass's would call them twice."""

    if hasattr(torch.optim.Optimizer, "profile_hook_step"):

        def _patch_step_function(self) -> None:
            self._zero_grad_profile_name = f"Optimizer.zero_grad#{type(self).__name__}.zero_grad"


_own_global_hooks: list[object] = []  # pre-hooks of ours, which our own steps need not call


def _hook_test() -> Callable[[torch.optim.Optimizer], bool]:
    module = sys.modules[torch.optim.Optimizer.__module__]
    before, after = (getattr(module, f"_global_optimizer_{when}_hooks", range(2)) for when in ("pre", "post"))

    def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
        """Whether torch would call any hook around this optimizer's step. True if that cannot be told."""
        own_before = getattr(optimizer, "_optimizer_step_pre_hooks", True)
        if own_before or getattr(optimizer, "_optimizer_step_post_hooks", True):
            return True
        return bool(after) or len(before) > len(_own_global_hooks)

    return has_step_hooks


has_step_hooks = _hook_test()
_is_profiling = getattr(torch.autograd, "_profiler_enabled", lambda: True)


def with_step_hooks(step: _Function) -> _Function:
    """For the one `step` of an `OptimizerBase` that calls the hooks and shows in a profile."""
    if not hasattr(torch.optim.Optimizer, "profile_hook_step"):
        return step
    observed: Any = torch.optim.Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def choose(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        # torch's wrapper takes a third of a small network's step, even when nobody is watching.
        if torch.compiler.is_compiling() or has_step_hooks(optimizer) or _is_profiling():
            return observed(optimizer, *args, **kwargs)
        return step(optimizer, *args, **kwargs)

    vars(choose)["hooked"] = True
    return cast(_Function, choose)


@functools.cache
def _library() -> ctypes.CDLL | None:
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    path = Path(torch.__file__).parent / "lib" / name
    return ctypes.CDLL(str(path)) if path.exists() else None


def c_function(name: str) -> Any:
    """A function of torch's stable C interface, or None."""
    return getattr(_library(), name, None)


def openmp_function(name: str) -> Any:
    """A function of the OpenMP library that torch's own threads belong to, or None."""
    if sys.platform == "win32":
        path = Path(torch.__file__).parent / "lib" / "libiomp5md.dll"
        return getattr(ctypes.CDLL(str(path)), name, None) if path.exists() else None
    # In the dynamic linker's order: a preloaded library comes before the one that torch was linked to.
    return getattr(ctypes.CDLL(None), name, None) or c_function(name)


class TensorLayout(NamedTuple):
    """Where native code finds four things, in 64-bit words."""

    type: int  # in a Python object
    handle: int  # in a tensor's Python object: the pointer to its C++ object, as C functions take it
    keys: int  # in that C++ object: the dispatch keys, which tell sparse, negated and other special tensors
    storage: int  # likewise: the pointer to its storage, which is only prefetched


_MOST_WORDS = 24  # the C++ object has at least this many


def tensor_layout() -> TensorLayout | None:
    """Found by searching different tensors for values that torch itself reports, or None."""
    plain = torch.ones(2, dtype=torch.complex64, device="cpu")
    probes = [plain, plain.conj(), nn.Parameter(plain.conj().imag)]
    dispatch_keys = getattr(torch._C, "_dispatch_keys", None)
    if dispatch_keys is None or not hasattr(plain, "_cdata") or not hasattr(dispatch_keys(plain), "raw_repr"):
        return None

    def search(count: int, pairs: list[tuple[int, int]]) -> int | None:
        """The word that, after each of these addresses, holds its value."""
        for word in range(count):
            if all(ctypes.c_uint64.from_address(start + 8 * word).value == x for start, x in pairs):
                return word
        return None

    own_words = Tensor.__basicsize__ // 8
    kind = search(own_words, [(id(x), id(type(x))) for x in probes])
    handle = search(own_words, [(id(x), x._cdata) for x in probes])
    keys = search(_MOST_WORDS, [(x._cdata, dispatch_keys(x).raw_repr()) for x in probes])
    storage = search(_MOST_WORDS, [(x._cdata, getattr(x.untyped_storage(), "_cdata", 0)) for x in probes])
    if kind is None or handle is None or keys is None:
        return None
    return TensorLayout(kind, handle, keys, storage or 0)


def has_bf16_instructions() -> bool:
    """Of the processor. If torch cannot tell, fp32 products give the same values."""
    return bool(getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


# Lists of tensors, sparse gradients and checkpoints.


def foreach(name: str, feature: str) -> Callable[..., Any]:
    """An operation on lists of tensors, such as "copy_"."""
    operation: Callable[..., Any] = _imported(f"torch:_foreach_{name}", feature)
    return operation


def is_foreach(operator: object, name: str) -> bool:
    """Whether the dispatcher's `operator` is that operation on lists of tensors."""
    return operator is getattr(torch.ops.aten, f"_foreach_{name}").default


def stored_values(sparse: Tensor) -> Tensor:
    """The values of a COO tensor, coalesced or not, as a view."""
    values: Tensor = _attribute(sparse, "_values", "A sparse gradient")()
    return values


def stored_indices(sparse: Tensor) -> Tensor:
    indices: Tensor = _attribute(sparse, "_indices", "A sparse gradient")()
    return indices


def load_hooks(optimizer: torch.optim.Optimizer, when: str) -> Iterable[Callable[..., Any]]:
    """`when` is "pre" or "post"."""
    hooks = _attribute(optimizer, f"_optimizer_load_state_dict_{when}_hooks", "load_state_dict()")
    return list(hooks.values())


class DistributedCheckpointCall(NamedTuple):
    options: Any  # its `StateDictOptions`
    with_model: bool  # whether this rank's call handles the model too
    names: Any  # for each weight of the model, the set of its names
    given: Any  # the state dict that is being loaded; None while saving
    asks_for_template: bool  # a load of whole tensors first calls `state_dict()`, and merges the two


def distributed_checkpoint_call() -> DistributedCheckpointCall | None:
    """The call of torch's `get_state_dict` or `set_state_dict` that this thread is in, if any."""
    module = "torch.distributed.checkpoint.state_dict"
    if module not in sys.modules:
        return None
    feature = "Distributed Checkpoint"
    getting = caller_variables([_imported(f"{module}:_get_optim_state_dict", feature)], "info")
    setting = caller_variables([_imported(f"{module}:_load_optim_state_dict", feature)], "info", "state_dict")
    if (call := setting or getting) is None:
        return None
    info = call[1][0]
    given = None if setting is None else setting[1][1] or {}
    with_model, names = (_attribute(info, name, feature) for name in ("handle_model", "fqn_param_mapping"))
    return DistributedCheckpointCall(info, with_model, names, given, bool(getting and setting))


def share_until_written(tensor: Tensor, duplicate: Tensor) -> None:
    """Frees a tensor's memory, by making it a copy-on-write clone of a duplicate with the same values.

    Whichever is written first gets memory of its own then, unless the other is gone by that time. It does
    nothing if the memory has other users, or if torch cannot do it.
    """
    lazy_clone = getattr(torch, "_lazy_clone", None)
    counts_users = hasattr(torch._C, "_storage_Use_Count")
    if lazy_clone is None or not counts_users or tensor.device.type not in ("cpu", "cuda"):
        return
    if not shares_storage(tensor):
        # Not the other way round: torch crashes when it writes to a lazy clone of what `torch.load` has read.
        tensor.data = lazy_clone(duplicate)


# DTensors.


def local_tensor(dtensor: Tensor) -> Tensor:
    """The very tensor that it holds, where `to_local` would make a view for autograd."""
    local: Tensor = _attribute(dtensor, "_local_tensor", _SHARDING)
    return local


def dtensor_spec(dtensor: Tensor) -> object:
    """Its mesh, placements, shape and dtype, as one object that is quick to compare."""
    return _attribute(dtensor, "_spec", _SHARDING)


def strided_shard(dim: int, split_factor: int) -> Any:
    kind = _imported("torch.distributed.tensor.placement_types:_StridedShard", _SHARDING)
    return kind(dim, split_factor=split_factor)


def is_strided_shard(placement: object) -> bool:
    return type(placement).__name__ == "_StridedShard"


def dtensor(
    piece: Tensor, mesh: Any, placements: Any, shape: Iterable[int], strides: Iterable[int]
) -> Tensor:
    """Not `from_local`, which would move an offloaded piece to the mesh's device."""
    from torch.distributed.tensor import DTensor

    specs = _imported("torch.distributed.tensor._dtensor_spec", _SHARDING)
    meta = _attribute(specs, "TensorMeta", _SHARDING)(torch.Size(shape), tuple(strides), piece.dtype)
    spec = _attribute(specs, "DTensorSpec", _SHARDING)(mesh, placements, meta)
    return DTensor(piece, spec, requires_grad=False)


def fsdp_weights() -> Iterator[tuple[Any, Tensor, Tensor | None]]:
    """For each weight under FSDP2: its module, its shard, and the gathered copy that graphs hold."""
    registry = sys.modules.get("torch.distributed._composable_state")
    states = {} if registry is None else _attribute(registry, "_module_state_mapping", _SHARDING)
    for module, state in [(module, state()) for module, state in states.items()]:
        groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
        for each in (each for group in groups if group is not None for each in group.fsdp_params):
            yield module, each.sharded_param, getattr(each, "_unsharded_param", None)


# Stepping in backward.

_AUTOGRAD = {
    "pass": "torch._C:_current_graph_task_id",
    "node": "torch._C:_current_autograd_node",
    "plain call": "torch._C:DisableTorchFunctionSubclass",
    "compiled": "torch._dynamo.compiled_autograd",
    "trees": "torch.utils._pytree",
    "saved": "torch._C._autograd:SavedTensor",
    "mode": "torch.utils._python_dispatch:TorchDispatchMode",
    "run": "torch.autograd:_engine_run_backward",
    "subclass": "torch:Tensor._make_wrapper_subclass",
}


def require_autograd_internals() -> None:
    """Fails now, and not in the middle of a backward pass."""
    for path in _AUTOGRAD.values():
        _imported(path, _BACKWARD)
    in_compiled_autograd()
    shares_storage(torch.empty(0, device="cpu"))


def in_backward() -> bool:
    """Whether this thread is working on a backward pass."""
    return _imported(_AUTOGRAD["pass"], _BACKWARD)() >= 0 or in_compiled_autograd()


def in_compiled_autograd() -> bool:
    module = _imported(_AUTOGRAD["compiled"], _BACKWARD)
    return bool(_attribute(module, "in_compiled_autograd_region", _BACKWARD))


def autograd_node() -> Any:
    """The node that this thread is evaluating, if any."""
    return _imported(_AUTOGRAD["node"], _BACKWARD)()


def without_subclass_overrides() -> contextlib.AbstractContextManager[None]:
    context: contextlib.AbstractContextManager[None] = _imported(_AUTOGRAD["plain call"], _BACKWARD)()
    return context


def leaves(tree: object) -> list[Any]:
    return list(_imported(_AUTOGRAD["trees"], _BACKWARD).tree_leaves(tree))


def map_leaves(kind: type, change: Callable[[Any], Any], tree: object) -> Any:
    return _imported(_AUTOGRAD["trees"], _BACKWARD).tree_map_only(kind, change, tree)


def tensor_without_storage(
    cls: type[_Tensor], shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> _Tensor:
    made: _Tensor = _imported(_AUTOGRAD["subclass"], _BACKWARD)(
        cls, shape, strides, dtype=dtype, device=device
    )
    return made


def version(tensor: Tensor, feature: str = _BACKWARD) -> int:
    """How often it has been changed in place."""
    return int(_attribute(tensor, "_version", feature))


def gradient_hooks(param: Tensor) -> list[object]:
    """Those of `register_post_accumulate_grad_hook`."""
    return list((_attribute(param, "_post_accumulate_grad_hooks", _BACKWARD) or {}).values())


def before_other_optimizers(hook: Callable[..., None]) -> None:
    """Registers a global step hook that does not send our own steps through torch's slow wrapper."""
    module = sys.modules[torch.optim.Optimizer.__module__]
    _own_global_hooks.append(module.register_optimizer_step_pre_hook(hook))


def around_folder_loads(around: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """From now on, `dcp.load` reads inside `around()`. It has no hook for the moment when all is read."""
    loader = _imported("torch.distributed.checkpoint.state_dict_loader", "dcp.load")
    original = _attribute(loader, "_load_state_dict", "dcp.load")

    @functools.wraps(original)
    def load(*args: Any, **kwargs: Any) -> Any:
        with around():
            return original(*args, **kwargs)

    loader._load_state_dict = load


def wrap_backward(
    around: Callable[[Any, bool], contextlib.AbstractContextManager[None]],
) -> Callable[[], None]:
    """Runs every backward pass inside `around(roots, has_inputs)`. Returns a function that undoes this.

    torch has no hook for the start of a pass, which is the last moment to refuse its graph.
    """
    names = vars(torch.autograd)
    original = names["_engine_run_backward"]

    @outside_compiled_graphs
    def run(roots: Any, *args: Any, **kwargs: Any) -> Any:
        with around(roots, bool(args[3] if len(args) > 3 else kwargs.get("inputs"))):
            return original(roots, *args, **kwargs)

    def undo() -> None:
        if names["_engine_run_backward"] is run:  # otherwise another library has wrapped ours since
            names["_engine_run_backward"] = original

    names["_engine_run_backward"] = run
    return undo


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors(node: object) -> Iterator[Tensor]:
    """What a node of a graph has saved for backward, without calling any hook that would unpack it."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        found = getattr(node, name)
        for saved in found if isinstance(found, tuple | list) else [found]:
            yield from (x for x in leaves(getattr(saved, "data", None)) if isinstance(x, Tensor))


def shows_saved_tensors() -> bool:
    """False in older versions, such as 2.8, where `saved_tensors` finds nothing."""
    return hasattr(_imported(_AUTOGRAD["saved"], _BACKWARD), "data")


def before_each_operation(check: Callable[[list[Any]], None]) -> contextlib.AbstractContextManager[object]:
    """A context that calls `check` with the arguments of each operation, even of those that autograd runs."""

    class Mode(_imported(_AUTOGRAD["mode"], _BACKWARD)):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
            check(leaves((args, kwargs)))
            return func(*args, **kwargs or {})

    return Mode()


def storage_id(tensor: Tensor) -> int:
    """It stays when the storage is freed and filled again."""
    return int(_attribute(tensor.untyped_storage(), "_cdata", _BACKWARD))


def shares_storage(tensor: Tensor) -> bool:
    """Whether its storage has other users than this tensor and the storage's own Python object."""
    storage = tensor.untyped_storage()  # an older torch counts this object only while Python holds it
    return _storage_users()(_attribute(storage, "_cdata", _BACKWARD)) > 2


@functools.cache
def _storage_users() -> Callable[[int], int]:
    if torch.__version__ < "2.8":
        # Only its CUDA builds have the function. The count follows the C++ object's table of methods.
        return lambda address: ctypes.c_uint32.from_address(address + 8).value
    return cast(Callable[[int], int], _imported("torch._C:_storage_Use_Count", _BACKWARD))


# Mixed precision.


def map_children(change: Callable[[Any], Any], tree: object) -> Any:
    """A container that torch knows, with each child changed. Itself if none changes, or if it is none."""
    # Not by `_imported`, which torch.compile cannot trace.
    flatten = _attribute(_attribute(torch.utils, "_pytree", _DECORATE), "tree_flatten", _DECORATE)
    children, spec = flatten(tree, is_leaf=lambda x: x is not tree)
    changed = [x if x is tree else change(x) for x in children]
    same = all(new is old for new, old in zip(changed, children, strict=True))
    return tree if same else spec.unflatten(changed)


def is_batch_or_instance_norm(module: nn.Module) -> bool:
    return isinstance(module, _imported("torch.nn.modules.batchnorm:_NormBase", _DECORATE))


def forward_hooks(module: nn.Module) -> dict[int, object]:
    """Its hooks before and after `forward`, by their handles' ids."""
    before, after = (_attribute(module, name, _DECORATE) for name in ("_forward_pre_hooks", "_forward_hooks"))
    return {**before, **after}


def remove_forward_hook(module: nn.Module, key: int) -> None:
    for name in ("pre_hooks", "pre_hooks_with_kwargs", "hooks", "hooks_always_called"):
        _attribute(module, f"_forward_{name}", _DECORATE).pop(key, None)


def loss_scale(scaler: torch.amp.GradScaler) -> Tensor | None:
    """The scale on its device, once `scale()` has created it."""
    scale: Tensor | None = _attribute(scaler, "_scale", _SCALER)
    return scale


def checked_loss_scale(scaler: torch.amp.GradScaler, action: str) -> Tensor:
    """With torch's own error if `scale()` has not been called."""
    scale: Tensor = _attribute(scaler, "_check_scale_growth_tracker", _SCALER)(action)[0]
    return scale


def scaler_records(scaler: torch.amp.GradScaler) -> dict[int, dict[str, Any]]:
    """What the scaler knows of each optimizer in this iteration, by the optimizer's id."""
    records: dict[int, dict[str, Any]] = _attribute(scaler, "_per_optimizer_states", _SCALER)
    return records


def scaler_stage(name: str) -> object:
    """ "READY", "UNSCALED" or "STEPPED", as those records spell it."""
    return _imported(f"torch.amp.grad_scaler:OptState.{name}", _SCALER)


# Wrappers of models. Without these names, a model counts as not wrapped.


def compiled_module(module: nn.Module) -> nn.Module | None:
    """The module inside a result of `torch.compile`."""
    return dict(module.named_children()).get("_orig_mod")


def uncompiled_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def broadcast_weights(zero_redundancy_optimizer: object) -> None:
    """As at the end of its step. Every rank makes this call."""
    _attribute(zero_redundancy_optimizer, "_sync_params", "Changing weights under ZeroRedundancyOptimizer")()


def is_piece_of_flat_shard(param: Tensor) -> bool:
    """Whether the first FSDP has flattened this weight, so that each rank holds another part of it."""
    return hasattr(param, "_fsdp_flattened")
