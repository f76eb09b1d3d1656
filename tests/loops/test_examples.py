import ast
import re

import pytest
import torch
from loop_models import script
from safetensors import safe_open

TEXT = "The café opens at nine.\nIt closes at five.\n"


def losses(output):
    return [float(x) for x in re.findall(r"loss ([\d.]+)", output)]


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
@pytest.mark.parametrize(
    "command",
    ["plain_loop --steps 40", "lightning_fit --epochs 2", "lightning_fit --epochs 2 --step-in-backward"],
)
def test_the_loss_falls(capsys, command):
    name, *arguments = command.split()
    script(f"examples/{name}.py").main(arguments)
    seen = losses(capsys.readouterr().out)
    assert seen[-1] < seen[0] / 2


def test_a_poisoned_batch_is_named_and_skipped(capsys, tmp_path):
    example = script("examples/find_bad_batch.py")
    example.main(["--plot", str(tmp_path / "norms.png")])
    output = capsys.readouterr().out
    assert "Skipped step 100. The gradient of area.weight" in output and "Steps skipped: 1\n" in output
    assert (tmp_path / "norms.png").read_bytes().startswith(b"\x89PNG")
    example.main(["--no-skipping"])
    assert losses(output)[-1] < losses(capsys.readouterr().out)[-1] / 2


def test_the_lowest_memory_set_up(capsys):
    script("examples/lowest_memory.py").main(["--steps", "15"])
    output = capsys.readouterr().out
    assert losses(output)[-1] < losses(output)[0] / 2
    assert 4 < float(re.search(r"([\d.]+) bytes a parameter", output)[1]) <= 4.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [["--step-in-backward", "--state-format", "int8"], ["--lora", "--lr", "1e-2"]]
)
def test_distilgpt2_learns_a_text(capsys, tmp_path, flags):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    sizes = ["--steps", "3", "--tokens", "12", "--batch-size", "1", "--output", str(tmp_path / "out")]
    script("examples/finetune.py").main([str(tmp_path / "text.txt"), *sizes, *flags])
    logs = [ast.literal_eval(x) for x in re.findall(r"\{'loss'.*?\}", capsys.readouterr().out)]
    assert float(logs[-1]["loss"]) < 0.9 * float(logs[0]["loss"])
    assert all(float(log["grad_norm"]) > 0 for log in logs)
    (saved,) = (tmp_path / "out").glob("*.safetensors")
    with safe_open(saved, "pt") as file:
        names = list(file.keys())
        assert all("lora" in name for name in names) == ("--lora" in flags)
        assert torch.count_nonzero(file.get_tensor(names[-1])) > 0  # LoRA's B starts at zero
    saved.unlink()


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (TEXT.encode(), "utf-8"),
        (TEXT.encode("utf-8-sig"), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode(), "utf-8"),
        (TEXT.replace("\n", "\r").encode(), "utf-8"),
        (TEXT.encode("utf-16"), "utf-16"),
        (("\ufeff" + TEXT).encode("utf-16-le"), "utf-16-le"),
        (TEXT.encode("cp1252"), "cp1252"),
    ],
)
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, content, encoding):
    (tmp_path / "text.txt").write_bytes(content)
    assert script("examples/finetune.py").read_text(tmp_path / "text.txt", encoding) == TEXT


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (TEXT.encode("utf-16"), [], "not utf-8 text.*--encoding utf-16"),
        (TEXT.encode("cp1252"), [], "not utf-8 text.*--encoding cp1252"),
        ("plain".encode("utf-16-le"), [], "NUL.*utf-16-le"),
        (b"", [], "is empty"),
        (b"\xef\xbb\xbf\r\n", [], "is empty"),
        (None, [], "cannot read"),
        (b"Hello", ["--encoding", "klingon"], "not a text encoding"),
        (b"Hello", [], "has only 1 tokens"),
        (b"Hello", ["--tokens", "5000"], "between 2 and 1024"),
    ],
)
def test_a_text_that_cannot_be_used_names_the_cause(tmp_path, content, flags, message):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        script("examples/finetune.py").main([str(tmp_path / "text.txt"), *flags])
