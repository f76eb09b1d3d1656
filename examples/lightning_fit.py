"""Lightning with a fusestep optimizer, gradient accumulation and a schedule. Needs `lightning`."""

import argparse

import lightning.pytorch as pl
import torch
from torch import nn

import fusestep
from fusestep.compat.lightning import StepInBackward


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 10))

    def training_step(self, batch):
        x, y = batch
        loss = nn.functional.cross_entropy(self.layers(x), y)
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        print(f"epoch {self.current_epoch + 1}: loss {self.trainer.callback_metrics['loss']:.3f}")

    def configure_optimizers(self):
        optimizer = fusestep.AdamW(self.parameters(), lr=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--step-in-backward", action="store_true", help="keep no gradients, and do not clip")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    x = torch.randn(1024, 32)
    data = torch.utils.data.TensorDataset(x, x[:, :10].argmax(1))
    trainer = pl.Trainer(
        max_epochs=args.epochs,
        devices=1,
        accumulate_grad_batches=2,
        gradient_clip_val=None if args.step_in_backward else 1.0,
        callbacks=[StepInBackward()] if args.step_in_backward else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), torch.utils.data.DataLoader(data, batch_size=64, shuffle=True))


if __name__ == "__main__":
    main()
