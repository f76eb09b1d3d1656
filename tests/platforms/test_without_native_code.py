"""Where generated code cannot run, or is not safe, steps go on without it after a warning."""

import functools
import sys
import sysconfig
from unittest import mock

import pytest
from helpers import build, raw, snapshot, train, weights

from fusestep import _torch, backends
from fusestep.backends import llvm
from fusestep.backends.llvm import jit
from fusestep.runtime.launch import native, pointers, task

SHAPES = [(70, 70), (37,)]


def trained(backend):
    params = weights(SHAPES)
    optimizer = build("AdamW", params, backend=backend)
    train(optimizer, params, 3)
    return optimizer


@pytest.fixture
def forget(monkeypatch):
    """Makes the process find out anew what it can link, until the test ends."""

    def forget():
        checks = functools.cache(native.native.__wrapped__)
        monkeypatch.setattr(pointers, "native", checks)
        monkeypatch.setattr(task, "native", checks)
        monkeypatch.setattr(task, "_signature", task.KernelSignature)
        monkeypatch.setattr(backends, "_llvm_failure", functools.cache(backends._llvm_failure.__wrapped__))

    return forget


def a_symbol_is_missing(monkeypatch):
    text = native.module_text
    monkeypatch.setattr(native, "module_text", lambda layout: text(layout).replace("Py_IncRef", "nowhere"))
    return "nowhere|Failed to materialize"


def llvm_rejects_the_text(monkeypatch):
    monkeypatch.setattr(native, "module_text", lambda layout: "nonsense")
    return "parsing error"


def python_lacks_a_function(monkeypatch):
    monkeypatch.setitem(native._PYTHON, "Py_Nothing", "")
    return "AttributeError.*Py_Nothing"


def python_is_free_threaded(monkeypatch):
    usual = sysconfig.get_config_var
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: name == "Py_GIL_DISABLED" or usual(name))
    return "free-threaded"


def torch_exports_no_getters(monkeypatch):
    usual = _torch.c_function
    monkeypatch.setattr(_torch, "c_function", lambda name: None if "aoti" in name else usual(name))
    return "On Windows, use 2.7"


def llvmlite_cannot_be_imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    monkeypatch.delitem(sys.modules, jit.__name__)
    monkeypatch.delattr(llvm, "jit")
    return "llvmlite.binding"


def nothing_links(monkeypatch):
    monkeypatch.setattr(jit, "link", mock.Mock(side_effect=RuntimeError("Permission denied")))
    return "Permission denied"


OF_THE_CHECKS = [
    a_symbol_is_missing,
    llvm_rejects_the_text,
    python_lacks_a_function,
    python_is_free_threaded,
    torch_exports_no_getters,
]
OF_ALL_CODE = [llvmlite_cannot_be_imported, nothing_links]


@pytest.mark.parametrize(
    ("fault", "backend"),
    [*((each, "auto") for each in OF_THE_CHECKS), *((each, "torch") for each in OF_THE_CHECKS + OF_ALL_CODE)],
)
def test_python_checks_the_tensors_after_one_warning(fault, backend, forget, monkeypatch):
    expected = snapshot(trained(backend))
    forget()
    with pytest.warns(UserWarning, match=f"(?s)checks tensors in Python.*({fault(monkeypatch)})") as caught:
        first, second = trained(backend), trained(backend)
    assert len(caught) == 1
    assert snapshot(first) == snapshot(second) == expected
    assert ("llvm on" in first.explain()) == (backend == "auto")


@pytest.mark.filterwarnings("ignore:fusestep checks tensors in Python")
@pytest.mark.parametrize("fault", OF_ALL_CODE)
def test_without_kernels_auto_takes_torch_operations_and_llvm_raises(fault, forget, monkeypatch):
    expected = snapshot(trained("torch"))
    forget()
    cause = fault(monkeypatch)
    with pytest.warns(RuntimeWarning, match=f'{cause}.*backend="torch"') as caught:
        first, second = trained("auto"), trained("auto")
    assert [each.category for each in caught].count(RuntimeWarning) == 1
    assert snapshot(first) == snapshot(second) == expected
    assert "torch backend, because llvmlite cannot build kernels" in first.explain()

    params = weights(SHAPES)
    with pytest.raises(RuntimeError, match=f'backend="llvm" cannot be used.*{cause}'):
        train(build("AdamW", params, backend="llvm"), params, 1)
    assert list(map(raw, params)) == list(map(raw, weights(SHAPES)))
