"""Does a format fine-tune as well as mixed precision? Trains pretrained distilgpt2, and compares losses.

    python benchmarks/finetuning.py
    python benchmarks/finetuning.py --only "master24, int8" --rates 1e-5

The text is Python's language reference. So that a CPU can afford it, only the last block trains, and the
output layer has only the tokens that the text uses. Forward and backward passes compute in fp32 on the
weights as they are stored, which keeps the optimizer's error apart from the products'.

The exit status is 1 if a set-up that has a limit ends further above mixed precision than that, on any seed.
"""

import argparse
import copy
import statistics
import sys
from pydoc_data.topics import topics

import torch
from tabulate import tabulate
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import fusestep
from fusestep.cli import peers

BATCH, CONTEXT, VALIDATION_WINDOWS, WARM_UP = 2, 32, 192, 20
BASELINE, LIMIT = "mixed precision", 0.1  # in percent
LIMITED = ("master24, int8", "stochastic, int4")


class MixedPrecision(torch.optim.AdamW):
    """torch's AdamW on fp32 masters, of which the model sees a bf16 copy."""

    def __init__(self, params, **options):
        self.weights = list(params)
        self.masters = [p.detach().float() for p in self.weights]
        super().__init__(self.masters, fused=True, **options)

    @torch.no_grad()
    def step(self):
        for master, weight in zip(self.masters, self.weights, strict=True):
            master.grad = weight.grad.float()
        super().step()
        for master, weight in zip(self.masters, self.weights, strict=True):
            weight.copy_(master)


def other(path, **fixed):
    return lambda params, seed, **options: peers.load(path)(params, **options, **fixed)


def ours(weight_format, state_format):
    return lambda params, **options: fusestep.AdamW(
        params, weight_format=weight_format, state_format=state_format, **options
    )


SETUPS = {
    BASELINE: lambda params, seed, **options: MixedPrecision(params, **options),
    "torch, bf16": other("torch.optim.AdamW", fused=True),
    **{
        ", ".join(formats): ours(*formats)
        for formats in [
            ("master32", "fp32"),
            ("master32", "scaled_fp16"),
            ("stochastic", "bf16"),
            ("master24", "int8"),
            ("stochastic", "int8"),
            ("stochastic", "int4"),
        ]
    },
    "bitsandbytes, 8 bits": other("bitsandbytes.optim.AdamW8bit"),
    "torchao, 8 bits": other("torchao.optim.AdamW8bit"),
    "torchao, 8 bits, stochastic": other("torchao.optim.AdamW8bit", bf16_stochastic_round=True),
}


class Task:
    """The pretrained model's last blocks, and the text as it leaves the blocks before them."""

    @torch.no_grad()
    def __init__(self, name, steps, blocks):
        # Every run starts from weights that bf16 holds exactly.
        model = (
            AutoModelForCausalLM.from_pretrained(name, attn_implementation="sdpa").bfloat16().float().eval()
        )
        text = " ".join(" ".join(topics[key] for key in sorted(topics)).split())
        tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
        windows, count = tokens.unfold(0, CONTEXT + 1, CONTEXT), steps * BATCH + VALIDATION_WINDOWS
        if count > len(windows):
            raise SystemExit(f"the text is enough for {(len(windows) - VALIDATION_WINDOWS) // BATCH} steps")
        # The last of these are held out.
        windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))[:count]]
        body = model.transformer
        vocabulary, self.targets = windows[:, 1:].unique(return_inverse=True)
        self.head, self.norm = model.lm_head.weight[vocabulary], body.ln_f.requires_grad_(False)
        self.blocks = body.h[-blocks:]
        body.h, body.ln_f = body.h[:-blocks], torch.nn.Identity()
        self.inputs = torch.cat([body(x[:, :-1], use_cache=False)[0] for x in windows.split(16)])
        self.steps = steps

    def loss(self, blocks, rows):
        x = self.inputs[rows]
        for block in blocks:
            x = block(x)
        return functional.cross_entropy(
            (self.norm(x) @ self.head.T).flatten(0, 1), self.targets[rows].flatten()
        )

    @torch.no_grad()
    def validation_loss(self, blocks):
        rows = torch.arange(self.steps * BATCH, len(self.inputs))
        return statistics.mean(self.loss(blocks, each).item() for each in rows.split(16))

    def final_loss(self, setup, lr, seed):
        """A seed picks the order of the batches and the rounding noise."""
        torch.manual_seed(seed)
        batches = torch.randperm(self.steps * BATCH).view(self.steps, BATCH)
        blocks = copy.deepcopy(self.blocks)
        stored = [torch.nn.Parameter(p.detach().bfloat16()) for p in blocks.parameters()]
        optimizer = SETUPS[setup](stored, lr=lr, weight_decay=0.01, seed=seed)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / WARM_UP, 1 - step / self.steps)
        )
        for rows in batches:
            grads = torch.autograd.grad(self.loss(blocks, rows), list(blocks.parameters()))
            for weight, grad in zip(stored, grads, strict=True):
                weight.grad = grad.bfloat16()
            optimizer.step()
            schedule.step()
            for weight, source in zip(blocks.parameters(), stored, strict=True):
                weight.detach().copy_(source.detach())
        return self.validation_loss(blocks)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--only", nargs="+", choices=SETUPS, default=list(SETUPS), metavar="SETUP")
    parser.add_argument("--rates", nargs="+", type=float, default=[1e-5, 1e-4])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--blocks", type=int, choices=range(1, 7), default=1, help="how many of them train")
    args = parser.parse_args()
    torch.set_num_threads(1)  # the order of torch's sums, and so the figures, depend on the thread count

    task, rows, passed = Task(args.model, args.steps, args.blocks), [], True
    print(f"The pretrained model's loss is {task.validation_loss(task.blocks):.4f}", flush=True)
    for lr in args.rates:
        losses = {}
        for setup in dict.fromkeys([BASELINE, *args.only]):
            losses[setup] = [task.final_loss(setup, lr, seed) for seed in args.seeds]
            gaps = [100 * (x / base - 1) for x, base in zip(losses[setup], losses[BASELINE], strict=True)]
            missed = setup in LIMITED and not all(gap <= LIMIT for gap in gaps)
            passed &= not missed
            rows.append([f"{lr:g}", setup, f"{statistics.mean(losses[setup]):.4f}"])
            rows[-1] += [f"{x:+.3f}%" for x in (*gaps, statistics.mean(gaps))]
            rows[-1].append(f"{LIMIT}%{' MISSED' * missed}" if setup in LIMITED else "")
            print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    headers = ["Rate", "AdamW with", "Loss", *(f"Seed {seed}" for seed in args.seeds), "Mean", "Limit"]
    print(tabulate(rows, headers, tablefmt="github", disable_numparse=True))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
