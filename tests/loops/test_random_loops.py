"""Random training loops, with and without stepping in backward, and with torch's scaler and ours."""

import collections

import pytest
from loop_models import ROOT
from random_loops import check

from fusestep.amp import scaler
from fusestep.runtime.in_backward import driver, progress, stale_reads

SEEDS = range(300)


@pytest.mark.slow
def test_loops_agree_or_are_refused_for_a_documented_reason():
    outcomes = collections.Counter(map(check, SEEDS))
    assert outcomes.pop(None) > 0.55 * len(SEEDS)
    manual = (ROOT / "docs/reference/step-in-backward.md").read_text(encoding="utf-8")
    assert len(outcomes) >= 6 and [reason for reason in outcomes if reason not in manual] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (progress.Progress, "find_fault"),
        (stale_reads, "refuse_graph"),
        (stale_reads, "has_alias"),
        (stale_reads, "guard"),
        (driver.Driver, "refuse_a_second_optimizer"),
        (driver.Driver, "before_zero_grad"),
        (scaler, "_runs_other_code"),
    ],
)
@pytest.mark.exhaustive
def test_the_loops_notice_a_missing_safeguard(owner, name, monkeypatch):
    monkeypatch.setattr(owner, name, lambda *_, **__: None)
    with pytest.raises(AssertionError, match="differ by"):
        for seed in SEEDS:
            check(seed)
