"""A program that knows nothing of fusestep: transformers' Trainer, then TRL's. It takes a folder."""

import sys
from pathlib import Path

import torch
import transformers
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<end>", *"abcdefghijklmno"]
TEXTS = [" ".join(WORDS[1 + (i * j) % 15] for j in range(1, 7)) for i in range(16)]
OPTIONS = dict(
    max_steps=4,
    save_steps=2,
    per_device_train_batch_size=2,
    learning_rate=1e-2,
    adam_epsilon=1e-4,
    weight_decay=0.1,
)
QUIET = dict(use_cpu=True, bf16=False, disable_tqdm=True, report_to="none")


def model():
    torch.manual_seed(0)
    sizes = dict(vocab_size=16, n_positions=16, n_embd=64, n_layer=1, n_head=2)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="<end>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")


def pairs():
    columns = {"prompt": ["a b "] * 8, "chosen": TEXTS[:8], "rejected": TEXTS[8:]}
    return dict(train_dataset=Dataset.from_dict(columns), processing_class=tokenizer())


def trainers(folder):
    rows = [dict.fromkeys(("input_ids", "labels"), tokenizer()(text).input_ids) for text in TEXTS]
    args = transformers.TrainingArguments(folder / "Trainer", **OPTIONS, **QUIET)
    yield transformers.Trainer(model(), args, train_dataset=rows)
    texts = dict(train_dataset=Dataset.from_dict({"text": TEXTS}), processing_class=tokenizer())
    yield trl.SFTTrainer(model(), trl.SFTConfig(folder / "SFTTrainer", **OPTIONS, **QUIET), **texts)
    args = trl.DPOConfig(folder / "DPOTrainer", **OPTIONS, **QUIET)
    yield trl.DPOTrainer(model(), model(), args=args, **pairs())


def main(folder):
    """Where there is a first checkpoint, it goes on from there."""
    for trainer in trainers(folder):
        name, start = type(trainer).__name__, [p.detach().clone() for p in trainer.model.parameters()]
        checkpoint = folder / name / "checkpoint-2"
        trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint.exists() else None)
        optimizer = trainer.optimizer.optimizer
        assert isinstance(optimizer, torch.optim.AdamW)
        result = type(optimizer).__module__, start, [p.detach() for p in trainer.model.parameters()]
        torch.save(result, folder / f"{name}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
