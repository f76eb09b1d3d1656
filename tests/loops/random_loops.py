"""Training loops drawn from a seed. `python tests/loops/random_loops.py 5000` runs that many."""

import collections
import contextlib
import functools
import random
import sys
import warnings
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, clip_grads_with_norm_, get_total_norm
from torch.utils.checkpoint import checkpoint

import fusestep

STEPS, SCALE, LIMIT = 4, 256.0, 0.01  # a power of two scales exactly, and the limit always clips


def filtered(params):
    clip_grad_norm_([p for p in params if p.grad is not None], LIMIT)


def by_total(params):
    clip_grads_with_norm_(params, LIMIT, get_total_norm([p.grad for p in params if p.grad is not None]))


def halve(params):
    for p in params:
        if p.grad is not None:
            p.grad.mul_(0.5)


def drop(params):
    for p in params:
        p.grad = None


EDITS = {
    "norm": lambda params: clip_grad_norm_(params, LIMIT),
    "value": lambda params: clip_grad_value_(params, LIMIT),
    "filtered": filtered,
    "total": by_total,
    "halve": halve,
}
OPTIMIZERS = {
    "AdamW": (fusestep.AdamW, dict(lr=0.01, eps=1e-3)),  # with this epsilon, a wrong scale shows
    "SGD1": (fusestep.SGD, dict(lr=0.1, momentum=0.9, weight_decay=0.1)),
    "Nesterov": (fusestep.SGD, dict(lr=0.1, momentum=0.9, nesterov=True)),
}
SAVING = {
    "plain": contextlib.nullcontext,
    "offloaded": torch.autograd.graph.save_on_cpu,
    "copied": lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x),
    "opaque": lambda: torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach, lambda get: get()),
    "checkpoint": contextlib.nullcontext,
}


@dataclass(frozen=True)
class Loop:
    """A generator feeds a critic. It is the critic's optimizer that may step in backward."""

    seed: int
    optimizer: str
    micro_batches: int
    scaler: str | None
    hook: str | None  # on the gradients
    edit: str | None
    edit_in: str
    discard: str | None
    discard_by: str
    clearing: str
    second: str  # whose weights the generator's optimizer has
    second_class: str
    second_first: bool
    second_pass: str | None  # for the generator, by which graph
    second_pass_late: bool
    saving: str
    logs: bool
    reads_alias: str | None  # of a weight, early in the forward pass

    @classmethod
    def draw(cls, seed):
        rng = random.Random(seed)

        def rarely(chance, *choices):
            return rng.choice(choices) if rng.random() < chance else None

        scaler = rarely(0.06, "dynamic") or rarely(0.5, "static")
        return cls(
            seed,
            optimizer=rng.choice(list(OPTIMIZERS)),
            micro_batches=rng.randint(1, 3),
            scaler=scaler,
            hook=rarely(0.02, "too late") or rarely(0.4, "tensor", "accumulated"),
            edit=rarely(0.13, *EDITS),
            edit_in=rng.choice(["loop", "step hook", "subclass"]),
            discard=rarely(0.2, "first", "first", "all"),
            discard_by=rng.choice(["optimizer", "zeros", "model", "assignment"]),
            clearing=rng.choice(["optimizer", "zeros", "model"]),
            second=rarely(0 if scaler else 0.1, "shared") or "own",  # torch's would unscale it twice
            second_class=rng.choice(["ours", "torch"]),
            second_first=rng.random() < 0.5,
            second_pass=rarely(0.4, "retained", "earlier graph", "later graph"),
            second_pass_late=rng.random() < 0.3,
            saving=rng.choice(list(SAVING)),
            logs=rng.random() < 0.3,
            reads_alias=rarely(0.15, "made outside", "made inside"),
        )

    def reasons(self):
        """What stepping in backward may say to refuse this loop, in the manual's words."""
        summed = self.optimizer == "SGD1" and self.micro_batches > 1
        late_pass = self.second_pass and self.second_pass_late
        applies = {
            "a dynamic scaler": self.scaler == "dynamic",
            "comes too late": self.edit or self.discard == "all" or self.hook == "too late" or self.logs,
            "a second gradient": self.discard == "all",
            "in the middle of this step": summed and (self.edit or self.discard or self.logs),
            "a second optimizer": self.second == "shared",
            "has already updated": late_pass or self.discard == "all" or self.reads_alias == "made inside",
            "modified by an inplace operation": late_pass,
        }
        return [reason for reason, holds in applies.items() if holds]


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.branch, self.last = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 1)

    def forward(self, x, branches):
        h = self.first(x).tanh()
        return self.last(h + self.branch(h).sin() if branches else h)


class Run:
    def __init__(self, loop, in_backward, scaler_class):
        torch.manual_seed(0)
        self.loop, self.rng = loop, random.Random(loop.seed)
        self.generator, self.critic = nn.Linear(6, 6), Critic()
        self.params = list(self.critic.parameters())
        self.initial = self.weights()
        self.optimizer = self.build_optimizer()
        shared = [self.critic.last.bias] if loop.second == "shared" else []
        kind = fusestep.SGD if loop.second_class == "ours" else torch.optim.SGD
        self.second = kind([*self.generator.parameters(), *shared], lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)
        options = dict(growth_interval=2 if loop.scaler == "dynamic" else 1000, enabled=bool(loop.scaler))
        if scaler_class is fusestep.amp.GradScaler:
            options["dynamic"] = loop.scaler == "dynamic"
        self.scaler = scaler_class("cpu", SCALE, **options)
        if loop.hook == "tensor":
            self.params[0].register_hook(lambda grad: grad.flip(0))
        elif loop.hook == "accumulated":
            self.params[0].register_post_accumulate_grad_hook(lambda p: halve([p]))
        if in_backward:
            self.optimizer.step_in_backward(self.scaler)
        if loop.hook == "too late":
            self.params[0].register_post_accumulate_grad_hook(lambda p: halve([p]))

    def weights(self):
        return torch.cat([p.detach().flatten() for p in (*self.params, *self.generator.parameters())])

    def build_optimizer(self):
        base, options = OPTIMIZERS[self.loop.optimizer]
        name, params = self.loop.edit, self.params

        def edit(*_):
            if self.has_gradients:  # clip_grad_value_ fails without
                EDITS[name](params)

        class Editing(base):
            def step(self, closure=None):
                edit()
                return super().step(closure)

        optimizer = (Editing if name and self.loop.edit_in == "subclass" else base)(self.params, **options)
        if name and self.loop.edit_in == "step hook":
            optimizer.register_step_pre_hook(edit)
        return optimizer

    def generate(self, x):
        x, weight = self.generator(x), self.critic.last.weight
        if self.loop.reads_alias is None:
            return x
        alias = weight.detach() if self.loop.reads_alias == "made outside" else weight
        return checkpoint(lambda y: (y + alias.detach()).sin(), x, use_reentrant=False)

    def loss(self, x, branches):
        critic = functools.partial(self.critic, branches=branches)
        if self.loop.saving == "checkpoint":
            critic = functools.partial(checkpoint, critic, use_reentrant=False)
        with SAVING[self.loop.saving]():
            return self.scaler.scale((critic(self.generate(x)) - 1).square().mean())

    def clear(self, how):
        if how == "model":
            self.critic.zero_grad()
        elif how == "assignment":
            drop(self.params)
        else:
            self.optimizer.zero_grad(set_to_none=how == "optimizer")

    def micro_batch(self, last, spoiled):
        loop = self.loop
        forward = functools.partial(self.loss, torch.randn(3, 6), self.rng.random() < 0.4)
        loss = forward() * (torch.inf if spoiled else 1)
        earlier = forward() if loop.second_pass == "earlier graph" else loss

        def second_pass():
            own = forward() if loop.second_pass == "later graph" else earlier
            (-own).backward(inputs=list(self.generator.parameters()), retain_graph=True)

        if loop.second_pass and not loop.second_pass_late:
            second_pass()
        with self.optimizer.accumulate(not last):
            inputs = self.params if loop.second_pass else None
            loss.backward(inputs=inputs, retain_graph=loop.second_pass == "retained")
        if loop.second_pass and loop.second_pass_late:
            second_pass()

    def step(self, number):
        loop = self.loop
        for i in range(loop.micro_batches):
            last = i == loop.micro_batches - 1
            self.micro_batch(last, spoiled=loop.scaler == "dynamic" and number == 2)
            if number == 1 and loop.discard == ("all" if last else "first"):
                self.clear(loop.discard_by)
        if loop.logs:
            self.logged = [p.grad.norm() for p in self.params if p.grad is not None]
        # torch's scaler refuses to step without gradients.
        has_gradients = self.has_gradients = not (
            number == 1 and loop.discard == "all" and loop.discard_by != "zeros"
        )
        if loop.edit and loop.edit_in == "loop" and has_gradients:
            self.scaler.unscale_(self.optimizer)
            EDITS[loop.edit](self.params)
        steps = (
            [functools.partial(self.scaler.step, self.optimizer)] if has_gradients or not loop.scaler else []
        )
        steps.append(functools.partial(self.scaler.step, self.second))
        for step in reversed(steps) if loop.second_first else steps:
            step()
        self.scaler.update()
        self.scheduler.step()
        self.clear(loop.clearing)
        self.generator.zero_grad()

    def movement(self):
        for number in range(STEPS):
            self.step(number)
        return self.weights() - self.initial


def check(seed):
    """Returns the reason for which stepping in backward has refused the loop, if it has."""
    loop = Loop.draw(seed)
    if loop.logs:  # which is refused, and would hide whatever else the loop does
        check_loop(loop)
    return check_loop(replace(loop, logs=False))


def check_loop(loop):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ordinary = Run(loop, False, fusestep.amp.GradScaler).movement()
        assert ordinary.isfinite().all() and ordinary.any(), loop
        if loop.scaler:
            assert_close(ordinary, Run(loop, False, torch.amp.GradScaler).movement(), loop, exact=True)
        try:
            early = Run(loop, True, fusestep.amp.GradScaler).movement()
        except (RuntimeError, ValueError) as error:
            reason = next((each for each in loop.reasons() if each in str(error)), None)
            assert reason, (loop, error)
            return reason
    # SGD1 sums micro-batches in another order.
    assert_close(early, ordinary, loop, exact=loop.optimizer != "SGD1" or loop.micro_batches == 1)
    return None


def assert_close(found, expected, loop, exact):
    error = ((found - expected).abs().sum() / expected.abs().sum()).item()
    assert error == 0 if exact else error < 1e-5, f"they differ by {error}: {loop}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(collections.Counter(map(check, range(int(sys.argv[1])))))
