"""timm's Kron, with the random numbers that ours draws, and without torch.compile."""

import functools

import torch

from fusestep.cli.peers import timm_optim
from fusestep.rule import standard_normal, uniform
from fusestep.runtime.launch.calls import seed_of


def share_draws(optimizer, module):
    """Changes an object of timm's class, which `module` defines."""

    def weights():
        return list(enumerate(p for group in optimizer.param_groups for p in group["params"]))

    def terms(expression, sample, factors, _):
        index, state = next(
            (i, x) for i, p in weights() if (x := optimizer.state.get(p, {})).get("Q") is factors
        )
        probe = standard_normal(sample[None], [seed_of(0, index, state["step"])])[0]
        return module._calc_A_and_conjB(expression, sample, factors, probe.to(sample.dtype))

    def precondition(factors, *others):
        """The next number that timm draws is for the decay, if that is stochastic."""
        for index, p in weights():
            if (state := optimizer.state.get(p, {})).get("Q") is factors and state["step"]:
                drawn[:] = uniform(p.new_empty(1), [~seed_of(0, index, state["step"])]).tolist()
        return module._precond_grad(factors, *others)

    drawn = [1.0]
    optimizer.rng.random = lambda: drawn[0]
    vars(optimizer).update(
        _calc_A_and_conjB=terms,
        _precond_grad=precondition,
        _q_terms=module._q_terms,
        _balance_Q=module._balance_Q,
    )
    return optimizer


@functools.cache
def kron():
    module = timm_optim("kron")

    class Kron(module.Kron):
        def _init_fns(self):
            self._tiny = torch.finfo(torch.bfloat16).tiny
            share_draws(self, module)

    return Kron
