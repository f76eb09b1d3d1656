"""The manual's code runs and does what it claims, and its links lead somewhere."""

import re
import shlex

import pytest
import torch
from manual import PAGES, ROOT, blocks, build_model, run_page

import fusestep
from fusestep.cli.main import _parser

ON_RANKS = "many-devices.md"  # test_ranks_manual.py runs it


def lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = build_model()

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    return Module


def for_trainers():
    import accelerate
    import lightning
    import transformers

    sizes = dict(vocab_size=16, n_positions=8, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    rows = torch.utils.data.TensorDataset(torch.randn(16, 64), torch.randint(10, (16,)))
    module = lightning_module()()
    module.configure_optimizers = lambda: fusestep.AdamW(module.parameters())

    class Accelerator:
        """Built at its first use, since `TrainingArguments` resets accelerate's state."""

        def __getattr__(self, name):
            if "real" not in vars(self):
                self.real = accelerate.Accelerator(gradient_accumulation_steps=2)
            return getattr(self.real, name)

    return dict(
        language_model=transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)),
        data=[dict.fromkeys(("input_ids", "labels"), torch.arange(8))] * 16,
        accelerator=Accelerator(),
        lightning=lightning,
        module=module,
        **{name: torch.utils.data.DataLoader(rows, batch_size=4) for name in ("loader", "batches")},
    )


def for_migrating():
    import hydra
    from omegaconf import OmegaConf

    return dict(hydra=hydra, config=OmegaConf.create(blocks("migrating.md", "yaml")[0]))


GIVEN = {"trainers.md": for_trainers, "migrating.md": for_migrating}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != ON_RANKS])
def test_the_code_of_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = list(run_page(page, **GIVEN.get(page, dict)())["model"].parameters())
    assert all(p.isfinite().all() for p in trained)
    assert page == "README.md" or not torch.equal(trained[0].float().cpu(), build_model()[0].weight)


def test_only_code_that_needs_a_gpu_is_not_run():
    assert all('"cuda"' in block for page in PAGES for block in blocks(page, "py"))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightnings_command_line_takes_the_dotted_path(tmp_path, monkeypatch):
    from lightning.pytorch.cli import LightningCLI

    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.yaml").write_text(blocks("migrating.md", "yaml")[1])
    cli = LightningCLI(
        lightning_module(), run=False, args=["--config=config.yaml", "--seed_everything=false"]
    )
    optimizer = cli.model.configure_optimizers()
    assert type(optimizer) is fusestep.AdamW and optimizer.defaults["state_format"] == "int8"


def test_the_line_of_a_replaced_optimizer_is_the_real_one(capsys):
    run_page("unchanged-programs.md")
    assert capsys.readouterr().err == blocks("unchanged-programs.md", "text")[0]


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
    headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_the_links_of_a_page_lead_to_files_and_headings(page):
    for file, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text(encoding="utf-8")
    ):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text(encoding="utf-8")
    assert [page for page in PAGES if page != "README.md" and f"{page})" not in readme] == []
