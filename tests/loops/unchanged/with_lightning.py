"""A program that knows nothing of fusestep. Lightning starts its second process itself. It takes a folder."""

import atexit
import os
import sys
from pathlib import Path

import lightning
import torch


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(64, 64)

    def training_step(self, x):
        return self.linear(x).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


if __name__ == "__main__":
    torch.manual_seed(0)
    module, data = Module(), torch.utils.data.DataLoader(torch.randn(32, 64), batch_size=4)
    before = module.linear.weight.detach().clone()
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=2, gradient_clip_val=1.0, **quiet)
    trainer.fit(module, data)
    keys = sorted(trainer.optimizers[0].state[module.linear.weight])
    torch.save((keys, module.linear.weight.detach() - before), Path(sys.argv[1], f"{trainer.global_rank}.pt"))
    # Exits without Python's shutdown, which a late thread of gloo would abort.
    atexit._run_exitfuncs()
    os._exit(0)
