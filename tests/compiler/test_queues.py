"""The threads' queues."""

from collections import defaultdict

import pytest
from helpers import build, snapshot, train, weights

from fusestep.backends.llvm import pool

SHAPES = [(700, 600), (5,), (300, 300), (200_000,), *[(64, 64)] * 20]


@pytest.fixture
def queues(monkeypatch):
    """Each launch's items, for each thread."""
    seen, make = [], pool.Queues

    def recording(items):
        seen.append([list(zip(*[iter(each)] * 6, strict=True)) for each in items])
        return make(items)

    monkeypatch.setattr(pool, "Queues", recording)
    return seen


def run(name):
    optimizer = build(name, params := weights(SHAPES))
    train(optimizer, params, 3)
    return snapshot(optimizer)


def test_a_tile_is_queued_for_one_thread_in_all_passes_and_all_threads_get_their_share(queues, threads):
    threads(3)
    run("Lamb")
    owners, visits = defaultdict(set), defaultdict(int)
    for thread, items in enumerate(queues[-1]):
        for row, tile, *_ in items:
            owners[row, tile].add(thread)
            visits[row, tile] += 1
    assert max(visits.values()) > 1 and {len(each) for each in owners.values()} == {1}
    assert {thread for each in owners.values() for thread in each} == {0, 1, 2}


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "CAME"])
@pytest.mark.parametrize("thief", [0, 2])
def test_one_thread_alone_steals_all_the_others_work(name, thief, threads, monkeypatch):
    threads(4)
    together = run(name)

    def only_the_thief(count, address):
        pool._worker()(min(thief, count - 1), count, address)

    monkeypatch.setattr(pool, "_on_threads", lambda: only_the_thief)
    assert run(name) == together
