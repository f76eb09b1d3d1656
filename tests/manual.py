"""The manual's pages, and what their code takes for granted."""

import re
from pathlib import Path

import torch
from torch import nn

import fusestep

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix().removeprefix("docs/"): path
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}


def blocks(page, language):
    text = PAGES[page].read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def build_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 10))


def assumed():
    """What the reference and the docstrings use without defining it. A guide defines all that it uses."""
    names = dict(torch=torch, fusestep=fusestep, model=build_model(), loss_fn=nn.CrossEntropyLoss())
    return names | dict(x=torch.randn(8, 64), y=torch.randint(10, (8,)))


def run_page(page, **more):
    """Its blocks run in order, and assert what they claim."""
    torch.manual_seed(0)
    names = {"__name__": "page", **(assumed() if page.startswith("reference/") else {}), **more}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)
    return names
