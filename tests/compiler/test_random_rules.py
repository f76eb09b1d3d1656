import pytest
from random_rules import check_random_rule


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
@pytest.mark.halved
def test_a_random_rule_gives_the_reference_result(seed):
    check_random_rule(seed, "llvm")
