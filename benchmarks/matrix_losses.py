"""Do the matrix optimizers train as their peers do, and better than AdamW? Uses the model of quality.py.

    python benchmarks/matrix_losses.py

Each optimizer gets the best of a few rates, chosen on a seed that is not reported. The exit status is 1 if
our mean loss is further from the peer's than the peer's seeds are from each other.
"""

import argparse
import statistics
import sys
import time

import torch
from quality import BATCH, CONTEXT, DEPTH, WIDTH, validation_loss
from tabulate import tabulate

import fusestep
from fusestep.cli.gpt import GPT, Corpus
from fusestep.cli.peers import peer

NAMES = ["AdamW", "Muon", "NorMuon", "AdaMuon", "SOAP"]
RATES = [3e-3, 1e-2, 3e-2]
TUNING_SEED, DECAY = 100, 0.01


def optimizers(name, model, lr, ours):
    """All are set so that their updates are about as long as AdamW's."""
    cls = getattr(fusestep, name) if ours else peer(name)
    if not name.endswith("Muon"):
        return [cls(model.parameters(), lr=lr, weight_decay=DECAY)]
    groups = [x | {"params": [p for _, p in x["params"]]} for x in fusestep.muon_groups(model)]
    options = {
        "Muon": dict(adjust_lr_fn="match_rms_adamw"),
        "NorMuon": dict(update_scale="match_rms", adamw_lr=lr, adamw_wd=DECAY),
        "AdaMuon": {},
    }[name] | dict(lr=lr, weight_decay=DECAY)
    if name == "Muon" and not ours:  # torch's takes only matrices
        rest = torch.optim.AdamW(groups[1]["params"], lr=lr, weight_decay=DECAY)
        return [cls(groups[0]["params"], **options), rest]
    return [cls(groups, **options)]


def training(corpus, name, lr, seed, steps, ours=True):
    """Yields the model after each step."""
    torch.manual_seed(seed)
    model = GPT(WIDTH, DEPTH, CONTEXT)
    both = optimizers(name, model, lr, ours)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(each, lambda step: min((step + 1) / 20, 1 - step / steps))
        for each in both
    ]
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        model.loss(corpus.batch(BATCH, CONTEXT, generator)).backward()
        for each in (*both, *schedules):
            each.step()
        model.zero_grad()
        yield model


def loss(corpus, *run):
    *_, model = training(corpus, *run)
    return validation_loss(corpus, model)


def step_times(corpus, rounds=12):
    """Of a whole training step, over AdamW's. A turn has ten steps, and so one of SOAP's refreshes."""
    runs = {name: training(corpus, name, RATES[0], 0, 10 * rounds) for name in NAMES}
    times = {name: [] for name in NAMES}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            for _ in range(10):
                next(run)
            times[name].append(time.perf_counter() - start)
    return {
        name: statistics.median(x / y for x, y in zip(its[1:], times["AdamW"][1:], strict=True))
        for name, its in times.items()
    }


def summary(losses):
    return f"{statistics.mean(losses):.3f} ({min(losses):.3f}–{max(losses):.3f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()
    torch.set_num_threads(1)

    corpus, rows, passed = Corpus(), [], True
    for name, cost in step_times(corpus).items():
        lr = min(RATES, key=lambda rate, name=name: loss(corpus, name, rate, TUNING_SEED, args.steps))
        fewer = round(args.steps / cost)
        ours, theirs, in_time = (
            [loss(corpus, name, lr, seed, *how) for seed in args.seeds]
            for how in ((args.steps,), (args.steps, False), (fewer,))
        )
        passed &= abs(statistics.mean(ours) - statistics.mean(theirs)) <= max(theirs) - min(theirs)
        rows.append([name, f"{lr:g}", summary(ours), summary(theirs), fewer, summary(in_time)])
        print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    headers = ["Optimizer", "lr", "Ours", "The peer", "Steps in AdamW's time", "Ours after those"]
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
