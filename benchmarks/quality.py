"""Does a format train as well as fp32? Trains the demo's model, and compares final validation losses.

    python benchmarks/quality.py formats                   # AdamW in every format
    python benchmarks/quality.py optimizers --steps 300    # every optimizer with int8 and int4 state

Each run is compared with fp32 on the same seed, in both directions: a dropped weight decay can lower the
loss. The exit status is 1 if any seed is outside its limit.

16-bit runs hold their weights and gradients in bf16, but the forward and backward passes compute in fp32
on those weights. That keeps the optimizer's error apart from the products', and many processors are very
slow at bf16 products.
"""

import argparse
import statistics
import sys
from dataclasses import dataclass

import torch
from tabulate import tabulate

import fusestep
from fusestep.cli.gpt import GPT, Corpus

WIDTH, DEPTH, CONTEXT, BATCH = 64, 2, 32, 16

# Rates at which each one learns, and options that put its state to use. At their usual rate of 1, Prodigy
# and DAdaptAdam are chaotic here: the noise floor is 3%, which would hide any format's error.
OPTIONS = {
    "APOLLOAdamW": dict(lr=5e-4),
    "ASGD": dict(lr=0.1),
    "AdEMAMix": dict(lr=1e-3, weight_decay=0.1),
    "AdaBelief": dict(lr=5e-4, weight_decay=0.1),
    "AdaMuon": dict(lr=1e-3),
    "Adadelta": dict(lr=0.5),
    "Adafactor": dict(lr=5e-3),
    "Adagrad": dict(lr=1e-2),
    "Adam": dict(lr=5e-4),
    "AdamP": dict(lr=5e-4, weight_decay=0.1),
    "AdamW": dict(lr=5e-4, weight_decay=0.1),
    "Adamax": dict(lr=2e-3),
    "Adan": dict(lr=1e-3),
    "Adopt": dict(lr=5e-4),
    "BertAdam": dict(lr=2e-4),
    "CAME": dict(lr=2e-4),
    "DAdaptAdam": dict(lr=0.1),
    "GaLoreAdamW": dict(lr=2e-3),
    "Kron": dict(lr=5e-4),
    "LaProp": dict(lr=5e-4),
    "Lamb": dict(lr=5e-3),
    "Lars": dict(lr=1.0, momentum=0.9, weight_decay=1e-4),
    "Lion": dict(lr=6e-4, weight_decay=0.1),
    "MuSGD": dict(lr=0.01, momentum=0.9),
    "Muon": dict(lr=2e-3),
    "NAdam": dict(lr=5e-4),
    "NorMuon": dict(lr=2e-3),
    "Prodigy": dict(lr=0.1),
    "ProdigyPlusScheduleFree": dict(lr=1.0),
    "RAdam": dict(lr=2e-3),
    "RAdamScheduleFree": dict(lr=2.5e-3),
    "RMSprop": dict(lr=5e-5, momentum=0.9),
    "RMSpropTF": dict(lr=1e-4, momentum=0.9),
    "RowWiseAdagrad": dict(lr=1e-2),
    "Rprop": dict(lr=1e-3, step_sizes=(1e-4, 1e-3)),
    "SGD": dict(lr=0.03, momentum=0.9),
    "SGDP": dict(lr=0.03, momentum=0.9, weight_decay=1e-4),
    "SGDScheduleFree": dict(lr=0.3),
    "SOAP": dict(lr=3e-3),
    "ScheduleFreeAdamW": dict(lr=1e-3, weight_decay=0.1),
    "SignSGD": dict(lr=6e-4, weight_decay=0.1),
    "SparseAdam": dict(lr=5e-4),
    "StableAdamW": dict(lr=5e-4),
    "TransformersAdafactor": dict(lr=5e-4, beta1=0.9, relative_step=False, scale_parameter=False),
}


@dataclass(frozen=True)
class Setting:
    weights: str = "fp32"  # or a weight format, which makes them bf16; "torch" is torch.optim on bf16
    state: str = "fp32"
    limit: float | None = None  # in percent
    rebuild: int = 0  # both this run and its fp32 baseline get a new optimizer after so many steps
    nudge: float = 0  # relative noise on the initial weights, to show how far chaos alone moves the loss

    def __str__(self):
        if self.nudge:
            return f"fp32, start moved by {self.nudge:g}"
        if self.rebuild:
            return f"{self.weights}, {self.state} state, rebuilt every {self.rebuild} steps"
        return "torch.optim on bf16" if self.weights == "torch" else f"{self.weights}, {self.state} state"


NOISE = Setting(nudge=1e-4)
FORMATS = [
    NOISE,
    Setting("torch"),
    Setting("master32", limit=0.05),
    Setting("master24", limit=0.3),
    Setting("stochastic", limit=0.3),
    Setting(state="bf16", limit=0.3),
    Setting(state="scaled_fp16", limit=0.3),
    Setting(state="int8", limit=0.3),
    Setting(state="int4", limit=1.5),
    Setting("stochastic", "bf16", 0.3),
    Setting("master24", "int8", 0.3),
    Setting("stochastic", "int4", 1.5),
    Setting("stochastic", "int8", 0.3, rebuild=10),
]
NARROW = [Setting(state="int8", limit=0.3), Setting(state="int4", limit=1.5)]


def build(name, setting, seed):
    torch.manual_seed(seed)
    model = GPT(WIDTH, DEPTH, CONTEXT).bfloat16()  # so that every run starts from the same values
    if setting.weights == "fp32":
        with torch.no_grad():
            for p in model.float().parameters():
                p += setting.nudge * p * torch.randn_like(p)
    if setting.weights == "torch":
        return model, getattr(torch.optim, name)(model.parameters(), **OPTIONS[name])
    params = fusestep.muon_groups(model) if name.endswith(("Muon", "MuSGD")) else model.parameters()
    if name in ("APOLLOAdamW", "GaLoreAdamW"):
        params = fusestep.low_rank_groups(model, rank=16)
    formats = {} if setting.weights == "fp32" else {"weight_format": setting.weights}
    return model, fusestep.create(
        name, params, state_format=setting.state, seed=seed, **formats, **OPTIONS[name]
    )


def layout(name, setting):
    """The keys and dtypes of the state. Two state formats that give the same ones give the same run."""
    model, optimizer = build(name, setting, 0)
    for p in model.parameters():
        p.grad = torch.ones_like(p)
    getattr(optimizer, "train", lambda: None)()
    optimizer.step()
    return [{key: x.dtype for key, x in state.items() if x.ndim} for state in optimizer.state.values()]


def rebuilt(optimizer):
    """A new optimizer with the same groups, no state, and so the step counts of a fresh run."""
    return type(optimizer)([dict(group) for group in optimizer.param_groups], seed=optimizer.defaults["seed"])


def final_loss(corpus, name, setting, seed, steps):
    model, optimizer = build(name, setting, seed)
    schedule_free = hasattr(optimizer, "train")
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1 if schedule_free else 1 - step / steps)
    )
    generator = torch.Generator().manual_seed(seed)
    if schedule_free:
        optimizer.train()
    for step in range(steps):
        if setting.rebuild and step and step % setting.rebuild == 0:
            optimizer = rebuilt(optimizer)
            schedule.optimizer = optimizer
        model.loss(corpus.batch(BATCH, CONTEXT, generator)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    if schedule_free:
        optimizer.eval()
    return validation_loss(corpus, model)


def validation_loss(corpus, model):
    with torch.no_grad():
        windows = corpus.validation.unfold(0, CONTEXT + 1, CONTEXT)
        return sum(model.loss(each).item() * len(each) for each in windows.split(64)) / len(windows)


def compare(corpus, name, settings, seeds, steps):
    """A row for each setting, and whether it is within its limit."""
    baseline = [final_loss(corpus, name, Setting(), seed, steps) for seed in seeds]
    yield [name, "fp32 loss", *(f"{x:.4f}" for x in baseline), f"{statistics.mean(baseline):.4f}", ""], True
    seen = {"fp32": layout(name, Setting())}
    for setting in settings:
        if setting.weights == "fp32" and not setting.nudge:
            own = layout(name, setting)
            if same := next((state for state, other in seen.items() if other == own), None):
                yield [name, f"{setting}: stored as with {same}", *[""] * (len(seeds) + 2)], True
                continue
            seen[setting.state] = own
        losses = [final_loss(corpus, name, setting, seed, steps) for seed in seeds]
        plain = Setting(rebuild=setting.rebuild)
        wanted = (
            [final_loss(corpus, name, plain, seed, steps) for seed in seeds] if setting.rebuild else baseline
        )
        gaps = [100 * (ours / theirs - 1) for ours, theirs in zip(losses, wanted, strict=True)]
        within = setting.limit is None or all(abs(gap) <= setting.limit for gap in gaps)
        verdict = "" if setting.limit is None else f"{setting.limit}%{'' if within else ' MISSED'}"
        yield [name, str(setting), *(f"{x:+.3f}%" for x in (*gaps, statistics.mean(gaps))), verdict], within


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=["formats", "optimizers"])
    parser.add_argument("--only", nargs="+", choices=fusestep.names(), metavar="OPTIMIZER")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--noise", action="store_true", help="add each optimizer's noise floor")
    args = parser.parse_args()
    torch.set_num_threads(1)  # the order of torch's sums, and so the figures, depend on the thread count

    names, settings = (["AdamW"], FORMATS) if args.table == "formats" else (fusestep.names(), NARROW)
    settings = [NOISE, *settings] if args.noise and NOISE not in settings else settings
    corpus, rows, passed = Corpus(), [], True
    for name in args.only or names:
        usable = [each for each in settings if each.weights != "torch" or hasattr(torch.optim, name)]
        for row, within in compare(corpus, name, usable, args.seeds, args.steps):
            print(*row, sep="  ", file=sys.stderr, flush=True)
            rows.append(row)
            passed &= within
    headers = ["Optimizer", "Weights and state", *(f"Seed {seed}" for seed in args.seeds), "Mean", "Limit"]
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
