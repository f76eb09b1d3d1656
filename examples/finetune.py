"""Fine-tunes distilgpt2 on a text file with Trainer, in full or with LoRA.

Needs `transformers` and `accelerate`, and for --lora `peft`.
"""

import argparse
from pathlib import Path


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return int(text)


def read_text(path, encoding):
    try:
        text = path.read_text(encoding)
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    except LookupError:
        raise SystemExit(f"--encoding {encoding} is not a text encoding that Python knows") from None
    except UnicodeError as error:
        raise SystemExit(
            f"{path} is not {encoding} text ({error}). Name its encoding, as in --encoding utf-16 or "
            "--encoding cp1252"
        ) from None
    if "\0" in text:
        raise SystemExit(f"{path} holds NUL characters. If it is UTF-16 text, pass --encoding utf-16-le")
    text = text.removeprefix("\ufeff")  # a byte order mark
    if not text.strip():
        raise SystemExit(f"{path} is empty")
    return text


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a plain text file to train on")
    parser.add_argument("--encoding", default="utf-8", help="of the text file (default: %(default)s)")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hub, or a folder")
    parser.add_argument("--output", default="finetuned", help="folder for the result (default: %(default)s)")
    parser.add_argument("--lora", action="store_true", help="train low-rank adapters only")
    parser.add_argument("--step-in-backward", action="store_true", help="keep no gradients, and do not clip")
    parser.add_argument("--state-format", default="fp32", choices=["fp32", "bf16", "int8"])
    parser.add_argument("--steps", type=positive, default=100)
    parser.add_argument("--batch-size", type=positive, default=4)
    parser.add_argument("--tokens", type=positive, default=128, help="in each training sequence")
    parser.add_argument("--lr", type=float, help="default: 5e-5, or 1e-3 with --lora")
    args = parser.parse_args(argv)
    text = read_text(args.text, args.encoding)

    # These take seconds to import, so a mistake in the arguments is reported first.
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainingArguments, set_seed

    import fusestep
    from fusestep.compat.transformers import Trainer

    longest = AutoConfig.from_pretrained(args.model).max_position_embeddings
    if not 2 <= args.tokens <= longest:
        raise SystemExit(f"--tokens is between 2 and {longest} for {args.model}")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(ids) < args.tokens:
        raise SystemExit(f"{args.text} has only {len(ids)} tokens. Use a longer text, or lower --tokens")
    sequences = [{"input_ids": each, "labels": each} for each in ids.unfold(0, args.tokens, args.tokens)]

    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(args.model)
    if args.lora:
        from peft import LoraConfig, get_peft_model

        transposed = model.config.model_type == "gpt2"  # it stores its matrices as (inputs, outputs)
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=transposed))

    training = TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=args.batch_size,
        learning_rate=(1e-3 if args.lora else 5e-5) if args.lr is None else args.lr,
        weight_decay=0.01,
        max_grad_norm=0 if args.step_in_backward else 1.0,
        logging_steps=max(1, args.steps // 10),
        save_strategy="no",
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    trainer = Trainer(
        model,
        training,
        train_dataset=sequences,
        optimizer_cls_and_kwargs=(fusestep.AdamW, {"state_format": args.state_format}),
        step_in_backward=args.step_in_backward,
    )
    trainer.train()
    trainer.save_model()
    tokenizer.save_pretrained(args.output)
    print(f"Saved to {args.output}")


if __name__ == "__main__":
    main()
