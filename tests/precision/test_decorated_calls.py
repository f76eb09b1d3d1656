"""What goes into and comes out of a model that `decorate` has cast."""

import collections
import copy
import dataclasses
import gc
import pickle
import types
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import BatchFeature

import fusestep
from fusestep.amp import decorate


def decorated(model, **options):
    return decorate(model, fusestep.AdamW(model.parameters()), **options)[0]


class Calls(nn.Linear):
    def __init__(self, body):
        super().__init__(2, 2)
        self.body = body

    def forward(self, batch):
        return self.body(super().forward, batch)


@dataclasses.dataclass
class Record:
    x: torch.Tensor


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor


class Pinnable:
    def __init__(self, x):
        self.x = x

    def pin_memory(self):
        return self


class Attributes(dict):
    def __init__(self, x):
        super().__init__(x=x)
        self.__dict__ = self


class Store(collections.abc.MutableMapping):
    def __init__(self, x):
        self.inner = {"x": x}

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


Pair = collections.namedtuple("Pair", "x y")
MAPPINGS = [
    lambda x: {"x": x},
    lambda x: collections.OrderedDict(x=x),
    lambda x: collections.defaultdict(list, x=x),
    lambda x: collections.UserDict(x=x),
    Store,
    Attributes,
]
RECORDS = [Record, Pinnable, Attributes, lambda x: types.SimpleNamespace(x=x)]
SEQUENCES = [lambda x: [x], lambda x: collections.deque([x]), lambda x: collections.UserList([x])]


@pytest.mark.parametrize(
    ("wrap", "get"),
    [
        *((wrap, lambda batch: batch["x"]) for wrap in MAPPINGS),
        *((wrap, lambda batch: batch.x) for wrap in (*RECORDS, Frozen, lambda x: Pair(x, 1))),
        *((wrap, lambda batch: batch[0]) for wrap in (*SEQUENCES, lambda x: (x,))),
        (lambda x: types.MappingProxyType({"x": x}), lambda batch: batch["x"]),
        (lambda x: {"a": [(Record(x),)]}, lambda batch: batch["a"][0][0].x),
        (lambda x: nn.utils.rnn.pack_sequence([x[None]]), lambda batch: batch.data),
    ],
)
def test_an_input_is_cast_in_any_container_and_the_callers_stays(wrap, get):
    batch = wrap(torch.ones(2))
    x = get(batch)
    output, kind = decorated(Calls(lambda linear, given: (linear(get(given)), type(given))))(batch)
    assert output.dtype == torch.bfloat16 and kind is type(batch)
    assert get(batch) is x and x.dtype == torch.float32


@pytest.mark.parametrize("wrap", MAPPINGS)
def test_the_caller_sees_writes_into_a_mapping(wrap):
    def body(linear, batch):
        batch["logits"] = linear(batch["x"])
        batch["log"].append(batch.pop("spare").dtype)

    x, log = torch.ones(2), [torch.ones(1)]
    batch = wrap(x)
    batch.update(log=log, spare=torch.ones(1))
    decorated(Calls(body))(batch)
    assert list(batch) == ["x", "log", "logits"] and batch["x"] is x and batch["log"] is log
    assert log[0].dtype == torch.float32 and log[1:] == [torch.bfloat16]


@pytest.mark.parametrize("wrap", RECORDS)
def test_the_caller_sees_writes_into_a_record(wrap):
    batch = wrap(torch.ones(2))
    decorated(Calls(lambda linear, given: setattr(given, "y", linear(given.x))))(batch=batch)
    assert (batch.x.dtype, batch.y.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("wrap", SEQUENCES)
def test_the_caller_sees_writes_into_a_sequence_even_after_an_exception(wrap):
    def body(linear, memory):
        memory.insert(0, linear(memory[0]))
        raise MemoryError

    x = torch.ones(2)
    memory = wrap(x)
    model = decorated(Calls(body))
    with pytest.raises(MemoryError):
        model(memory)
    assert len(memory) == 2 and memory[1] is x
    model = weakref.ref(model)
    gc.collect()
    assert model() is None  # the failed call has left no record behind


def test_a_batch_may_hold_itself_and_other_objects_are_left_alone():
    class Cache:
        x = torch.ones(2)

    batch = {"x": torch.ones(2), "cache": Cache(), "teacher": nn.Linear(2, 2)}
    batch["all"] = batch
    given = decorated(Calls(lambda _, given: given))(batch)
    assert given["cache"] is batch["cache"] and given["teacher"] is batch["teacher"]


@pytest.mark.slow
def test_a_compiled_model_needs_no_graph_break_for_a_batch():
    def body(linear, batch):
        batch["y"] = linear(batch["x"][0])
        return batch["y"]

    torch.compiler.reset()
    model = torch.compile(
        decorated(nn.Sequential(Calls(body), nn.LayerNorm(2))), backend="eager", fullgraph=True
    )
    for _ in range(2):
        batch = {"x": (torch.ones(2),), "name": "a"}
        assert model(batch).dtype == batch["y"].dtype == torch.bfloat16
        assert batch["x"][0].dtype == torch.float32


@pytest.mark.slow
def test_a_compiled_checkpoint_may_hold_a_kept_module():
    class Block(nn.Sequential):
        def forward(self, batch):
            return checkpoint(self[1], self[0](batch["x"]), use_reentrant=False)

    torch.compiler.reset()
    model = decorated(Block(nn.Linear(2, 2), nn.LayerNorm(2)))
    batch = {"x": torch.tensor([1.0, 3.0])}
    assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(batch), model(batch))


def test_a_recursive_call_loses_no_write():
    def body(linear, batch):
        if batch.pop("again", False):
            model(batch)
            batch["y"] = linear(batch["x"])

    model, batch = decorated(Calls(body)), {"x": torch.ones(2), "again": True}
    model(batch)
    assert list(batch) == ["x", "y"]


def test_a_batch_of_transformers_is_cast_and_written():
    batch = BatchFeature({"x": torch.ones(2)})
    decorated(Calls(lambda linear, given: given.update(y=linear(given.x))))(batch)
    assert (batch.x.dtype, batch.y.dtype) == (torch.float32, torch.bfloat16)


def blocks():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4), nn.Softmax(-1)) for _ in range(2)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("twin", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("part", [lambda m: m, lambda m: m[1]])
def test_a_model_that_is_cast_again_runs_in_its_new_dtype(part, twin, dtype):
    model, plain = twin(part(decorated(blocks()))).to(dtype), part(blocks()).to(dtype)
    plain.load_state_dict(model.state_dict())
    x = torch.randn(3, 4, dtype=dtype)
    assert model(x).dtype == dtype and torch.equal(model(x), plain(x))


def test_a_kept_module_without_weights_follows_a_cast_to_fp64():
    model, plain = decorated(blocks(), keep_fp32=nn.Softmax).double(), blocks().double()
    plain.load_state_dict(model.state_dict())
    x = torch.randn(3, 4, dtype=torch.float64)
    assert torch.equal(model(x), plain(x))


def test_the_hooks_keep_no_model_alive():
    model = decorated(blocks())
    model(torch.ones(4))
    gc.disable()
    try:
        weight = weakref.ref(model[0][1].weight)
        del model
        assert weight() is None
    finally:
        gc.enable()
