import os

import pytest
import torch
from rank_pool import Pool


@pytest.fixture(scope="session")
def ranks(request):
    if not (hasattr(os, "fork") and torch.distributed.is_available()):
        pytest.skip("needs fork and torch.distributed")
    pool = Pool({item.module.__name__ for item in request.session.items if "ranks" in item.fixturenames})
    yield pool
    pool.close()
