"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import fusestep

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE = {
    name: blocks
    for name, path in PAGES.items()
    if (
        blocks := re.findall(
            r"^```python\n(.*?)^```", path.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
        )
    )
}


@pytest.mark.parametrize("page", CODE)
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 10))
    x, y = torch.randn(8, 64), torch.randint(10, (8,))
    names = dict(
        __name__="page", torch=torch, fusestep=fusestep, model=model, x=x, y=y, loss_fn=nn.CrossEntropyLoss()
    )
    for block in CODE[page]:
        exec(compile(block, page, "exec"), names)
    assert all(p.isfinite().all() for p in names["model"].parameters())


@pytest.mark.parametrize("page", PAGES)
def test_the_links_of_a_page_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", PAGES[page].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[page].parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    assert [page for page in PAGES if page != "README.md" and f"docs/{page}" not in readme] == []
