"""Parses the command line."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import torch

from ..backends import Backend
from ..compat.equals import PACKAGES
from ..compat.option_text import parsed
from ..compat.patch import check_options, packages_named
from ..formats.weights import WeightFormat
from ..rule.trace import StateFormat
from . import bench, cases, check, contenders, demo, full, peers, run

_REPORT = Path("fusestep-report.txt")


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 1")
    return int(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from error


def _packages(text: str) -> list[str]:
    try:
        return packages_named([] if text == "none" else text.split(","))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def _output(text: str) -> Path:
    # Checked now, so that a typing error does not cost the whole run.
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in a directory that exists")
    return path


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m fusestep", description="Every PyTorch optimizer, fused.")
    commands = parser.add_subparsers(dest="command", required=True)
    running = commands.add_parser(
        "run", help="run a program as it is, with its optimizers replaced by fusestep's"
    )
    running.add_argument(
        "--state-format", choices=get_args(StateFormat), help="(default: fp32, or int8 for an 8-bit class)"
    )
    running.add_argument(
        "--weight-format",
        choices=get_args(WeightFormat),
        help="of 16-bit weights (default: master32, or stochastic for an 8-bit class)",
    )
    running.add_argument(
        "--offload-state",
        action=argparse.BooleanOptionalAction,
        help="keep the state in the CPU's memory (default: only for a paged class)",
    )
    running.add_argument("--backend", choices=get_args(Backend), help="(default: auto)")
    running.add_argument(
        "--option",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="any option that every optimizer takes, such as skip_spikes=6; it may be repeated",
    )
    running.add_argument(
        "--only",
        type=_packages,
        action="extend",
        metavar="PACKAGES",
        help=f"replace only these packages' classes: none, or some of {','.join(PACKAGES)} (default: all)",
    )
    running.add_argument("-m", dest="module", action="store_true", help="the program is a module")
    running.add_argument("program", nargs=argparse.REMAINDER, help="a script, and its own arguments")
    checking = commands.add_parser(
        "check", help="versions, backends and a comparison with torch, for a bug report"
    )
    checking.add_argument(
        "--full",
        action="store_true",
        help="every optimizer and format, streams, CUDA graphs and speed, in under eight minutes",
    )
    in_full = checking.add_argument_group("with --full")
    in_full.add_argument("--report", type=_output, metavar="FILE", help=f"(default: {_REPORT})")
    in_full.add_argument("--only", type=_pattern, metavar="REGEX", help="run the checks whose name matches")
    in_full.add_argument("--device", choices=["cpu", "cuda"], help="(default: cuda, if there is one)")
    in_full.add_argument(
        "--parameters",
        type=_positive,
        metavar="N",
        help="the timed model's size (default: 50M on a CPU; on a GPU 1B, or what fits)",
    )
    train = commands.add_parser("demo", help="train a small GPT with torch's AdamW and with fusestep's")
    train.add_argument(
        "--steps", type=_positive, default=150, help="for each optimizer (default: %(default)s)"
    )
    timing = commands.add_parser("bench", help="time the step beside the classes that it replaces")
    timing.add_argument("--suite", choices=list(cases.SUITES), default="peers", help="(default: %(default)s)")
    timing.add_argument("--only", type=_pattern, metavar="REGEX", help="run the cases whose name matches")
    timing.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    timing.add_argument(
        "--parameters",
        type=_positive,
        metavar="N",
        help="the model's size (default: 50M on a CPU, 1B on a GPU)",
    )
    timing.add_argument(
        "--rounds", type=_positive, default=11, help="timed turns of each (default: %(default)s)"
    )
    timing.add_argument(
        "--compile", action="store_true", help="add those classes under torch.compile; slow to start"
    )
    timing.add_argument("--json", type=_output, metavar="FILE", help="also write the results there")
    timing.add_argument("--chart", type=_output, metavar="FILE", help="also draw them, as .svg, .png or .pdf")
    return parser


def _check(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if not args.full:
        for name in ("report", "only", "device", "parameters"):
            if getattr(args, name) is not None:
                parser.error(f"--{name} needs --full")
        return check.run()
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    path = args.report or _REPORT
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        parser.error(f"{path} cannot be written; name another file with --report")
    timings, rest = full.plan(device, args.parameters, args.only)
    if not timings and not rest:
        parser.error(f"--only {args.only.pattern} matches no check")
    return full.run(timings, rest, device, path)


def _run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if not args.program:
        parser.error("run needs a script, or -m and a module")
    if not (args.module or Path(args.program[0]).exists()):
        parser.error(
            f"there is no script {args.program[0]}. What follows `run` is what would follow `python`"
        )
    names = ("state_format", "weight_format", "offload_state", "backend")
    options = {name: x for name in names if (x := getattr(args, name)) is not None}
    try:
        more = parsed(",".join(args.option), "--option ")
        for name in more.keys() & options.keys():
            raise ValueError(f"{name} is given twice")
        check_options(options | more)
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    options |= more
    return run.run(["-m", *args.program] if args.module else args.program, options, args.only)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command == "run":
        return _run(parser, args)
    if args.command == "demo":
        demo.run(args.steps)
        return 0
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch sees no GPU")
    if args.command == "check":
        return _check(parser, args)
    if args.chart and not peers.installed("matplotlib"):
        parser.error("--chart needs matplotlib (pip install matplotlib)")
    if args.chart and args.chart.suffix not in (".svg", ".png", ".pdf"):
        parser.error("--chart takes a name that ends in .svg, .png or .pdf")
    setting = contenders.Setting(torch.device(args.device), args.parameters, args.compile)
    chosen = [
        case for case in cases.SUITES[args.suite](setting) if not args.only or args.only.search(case.name)
    ]
    if not chosen:
        parser.error(f"--only {args.only.pattern} matches no case of the {args.suite} suite")
    bench.run(chosen, setting.device, args.rounds, args.json, args.chart)
    return 0
