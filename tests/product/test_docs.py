"""The manual's code runs and does what it claims, and its links lead somewhere."""

import re
import shlex

import pytest
import torch
from manual import PAGES, ROOT, blocks, build_model, run_page

import fusestep
from fusestep.cli.main import _parser

ON_RANKS = ("guides/multi-gpu.md", "reference/distributed.md")  # test_ranks_manual.py runs them
MIGRATING, RUN = "reference/migrating.md", "reference/run.md"


def lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = build_model()

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    return Module


def for_migrating():
    import hydra
    from omegaconf import OmegaConf

    return dict(hydra=hydra, config=OmegaConf.create(blocks(MIGRATING, "yaml")[0]))


def with_code():
    for page in PAGES:
        if blocks(page, "python") and page not in ON_RANKS:
            yield pytest.param(page, marks=[pytest.mark.slow] * ("hugging-face" in page))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", list(with_code()))
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page(page, **(for_migrating() if page == MIGRATING else {}))
    assert all(p.isfinite().all() for p in names["model"].parameters())
    assert any(each.state for each in names.values() if isinstance(each, fusestep.Optimizer))


def test_only_code_that_needs_a_gpu_is_not_run():
    assert all('"cuda"' in block for page in PAGES for block in blocks(page, "py"))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightnings_command_line_takes_the_dotted_path(tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text(blocks(MIGRATING, "yaml")[1])
    cli = LightningCLI(
        lightning_module(), run=False, args=["--config=config.yaml", "--seed_everything=false"]
    )
    optimizer = cli.model.configure_optimizers()
    assert type(optimizer) is fusestep.AdamW and optimizer.defaults["state_format"] == "int8"


def test_the_line_of_a_replaced_optimizer_is_the_real_one(capsys):
    run_page(RUN)
    assert capsys.readouterr().err == blocks(RUN, "text")[0]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh")])
def test_the_commands_of_a_page_have_real_flags_files_and_targets(page):
    """Other tests run them, at smaller sizes."""
    for line in "".join(blocks(page, "sh")).splitlines():
        words = shlex.split(line, comments=True)
        if "fusestep" in words:
            _parser().parse_args(words[words.index("fusestep") + 1 :])
        assert words[0] != "make" or f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        assert all((ROOT / word).exists() for word in words if re.match("(tests|examples|benchmarks)/", word))


def anchors(path):
    """GitHub's. `make docs` checks the site's, among which are those of the API reference."""
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_of_a_page_lead_to_files_and_headings(page):
    for file, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8")
    ):
        target = PAGES[page].parent / file if file else PAGES[page]
        is_heading = anchor and not anchor.startswith("fusestep.")
        assert target.exists() and (not is_heading or anchor in anchors(target)), (file, anchor)


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    assert [page for page in PAGES if page != "README.md" and f"{page})" not in readme] == []


def test_the_changelog_begins_with_this_version():
    changelog = PAGES["CHANGELOG.md"].read_text(encoding="utf-8")
    assert re.findall(r"^## (\d.*)", changelog, re.MULTILINE)[0] == fusestep.__version__
