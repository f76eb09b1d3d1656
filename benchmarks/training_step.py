"""Memory and time of a whole training step of distilgpt2 on the CPU, each row in a fresh process.

Needs `transformers` and `psutil`. The default batch is small because a processor without bf16
instructions takes a tenth of a second for each token in bf16. Memory between steps does not depend on it.
"""

import argparse
import concurrent.futures
import gc
import multiprocessing
import statistics
import sys
from pathlib import Path

import psutil
import torch
from tabulate import tabulate

import fusestep
from fusestep.cli.machine import processor
from fusestep.cli.measure import bytes_held, ratio, seconds, take_turns

CPU, MIB = torch.device("cpu"), 2**20
LEAN = dict(weight_format="stochastic", state_format="int8")
# The weights' dtype, the optimizer, its options, and whether it steps in backward.
ROWS = {
    "torch AdamW, default": (torch.float32, torch.optim.AdamW, {}, False),
    "torch AdamW, fused": (torch.float32, torch.optim.AdamW, {"fused": True}, False),
    "fusestep AdamW, fp32": (torch.float32, fusestep.AdamW, {}, False),
    "fusestep AdamW, fp32, in backward": (torch.float32, fusestep.AdamW, {}, True),
    "fusestep AdamW, bf16 stochastic, int8, in backward": (torch.bfloat16, fusestep.AdamW, LEAN, True),
}


def load(args, dtype):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).train()
    for param in model.parameters():  # a weight that maps the checkpoint's file would count differently
        param.data = param.data.clone()
    return model, torch.randint(model.config.vocab_size, (args.batch_size, args.tokens))


def training_step(model, ids, optimizer):
    def step():
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


def peak_during(work):
    """The process's highest resident memory while `work` runs. Only Linux can leave out what came before."""
    if sys.platform != "linux":
        work()
        return float("nan")
    Path("/proc/self/clear_refs").write_text("5")
    work()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def row(args, name):
    dtype, cls, options, in_backward = ROWS[name]
    model, ids = load(args, dtype)
    params = list(model.parameters())
    idle = resident() - sum(p.nbytes for p in params)
    optimizer = cls(params, lr=1e-5, **options)
    step, times, in_flight = training_step(model, ids, optimizer), [], []

    def count(_):
        # A weight that has moved has a placeholder in `.grad`, which takes no memory.
        in_flight.append(sum(p.grad.nbytes for p in params if type(p.grad) is torch.Tensor))

    hooks = [p.register_post_accumulate_grad_hook(count) for p in params]  # these run before the optimizer's
    if in_backward:
        optimizer.step_in_backward()
    step()  # creates the state and compiles
    for hook in hooks:
        hook.remove()
    peak = peak_during(lambda: times.extend(seconds(step, CPU) for _ in range(args.steps)))
    each = bytes_held(optimizer) / sum(p.numel() for p in params)
    return name, statistics.median(times), peak / MIB, (peak - idle) / MIB, each, max(in_flight) / MIB


def overhead(args, name):
    """Time in backward over the ordinary time. Two copies of the model take turns in one process."""
    dtype, cls, options, _ = ROWS[name]
    steps = []
    for in_backward in (True, False):
        model, ids = load(args, dtype)
        optimizer = cls(model.parameters(), lr=1e-5, **options)
        if in_backward:
            optimizer.step_in_backward()
        steps.append(training_step(model, ids, optimizer))
    early, ordinary = take_turns(steps, CPU, args.rounds)
    return statistics.median(early), statistics.median(ordinary), ratio(early, ordinary)


def growth(args):
    """Resident memory after a warm-up, halfway and at the end, for the leanest set-up on a small model."""
    layers = [torch.nn.Linear(128, 128), torch.nn.GELU(), torch.nn.Linear(128, 128)]
    model, x = torch.nn.Sequential(*layers).bfloat16(), torch.randn(2, 128).bfloat16()
    optimizer = fusestep.AdamW(model.parameters(), **LEAN)
    optimizer.step_in_backward()
    marks = []
    for steps in (100, args.growth_steps // 2, args.growth_steps - args.growth_steps // 2):
        for _ in range(steps):
            model(x).float().square().mean().backward()
            optimizer.step()
        marks.append(resident() / MIB)
    return marks


def fresh(args, function, *more):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, torch.set_num_threads, (args.threads,)) as pool:
        return pool.submit(function, args, *more).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=32, help="in each sequence")
    parser.add_argument("--steps", type=int, default=3, help="timed in each row")
    parser.add_argument("--rounds", type=int, default=12, help="of the overhead's measurement")
    parser.add_argument(
        "--bf16-overhead", action="store_true", help="measure it on the last row, not in fp32"
    )
    parser.add_argument("--growth-steps", type=int, default=2000)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()

    print(f"{processor()}, {args.threads} threads, torch {torch.__version__}")
    print(f"{args.model}, {args.batch_size} x {args.tokens} tokens; forward, backward and step\n")
    headers = ["", "step, s", "peak, MiB", "peak over idle, MiB", "bytes a parameter", "gradients, MiB"]
    rows = [fresh(args, row, name) for name in ROWS]
    print(tabulate(rows, headers, "github", floatfmt=("", ".3f", ".0f", ".0f", ".3f", ".0f")))
    print("\nIdle: the process without the weights. Bytes: weights and state, between steps.")
    print(
        "Gradients: the most that `.grad` held at once. The peak also has a tied weight's partial sums.\n",
        flush=True,
    )

    name = list(ROWS)[-1 if args.bf16_overhead else -2]
    early, ordinary, share = fresh(args, overhead, name)
    print(f"{name}: {early:.3f} s, against {ordinary:.3f} s with the ordinary step: {share - 1:+.1%}")
    first, middle, last = fresh(args, growth)
    print(f"Resident memory over {args.growth_steps} steps: {first:.2f}, {middle:.2f}, {last:.2f} MiB")


if __name__ == "__main__":
    main()
