import os

import pytest
import torch
from rank_pool import Pool


@pytest.fixture(scope="session")
def ranks():
    if not (hasattr(os, "fork") and torch.distributed.is_available()):
        pytest.skip("needs fork and torch.distributed")
    pool = Pool()
    yield pool
    pool.close()
