import sys

import pytest


@pytest.fixture
def small_pieces(monkeypatch):
    """Small tensors are cut, and set aside, as large ones are."""
    import fusestep.backends.batched  # noqa: F401

    sizes = dict(CHUNK=2048, SPARE_BYTES=0, DEVICE_TILE=2048, _BATCH_ELSEWHERE=1)
    modules = [module for name, module in sys.modules.items() if name.startswith("fusestep.")]
    for name, size in sizes.items():
        holders = [module for module in modules if name in vars(module)]
        assert holders
        for module in holders:
            monkeypatch.setattr(module, name, size)
