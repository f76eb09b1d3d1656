"""Trains a small model, meets a poisoned batch, names the layer, skips the step and goes on.

With --plot FILE it draws each layer's gradient norm and update ratio over time, which needs matplotlib.
"""

import argparse

import torch
from torch import nn

import fusestep


class Model(nn.Module):
    """Prices a house from its area and from eight other features."""

    def __init__(self):
        super().__init__()
        self.area, self.features = nn.Linear(1, 32), nn.Linear(8, 32)
        self.hidden, self.output = nn.Linear(32, 32), nn.Linear(32, 1)

    def forward(self, area, features):
        return self.output(self.hidden(self.area(area) + self.features(features).tanh()).relu())


def draw(history, poisoned, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.2), layout="constrained")
    grads = torch.stack([each.grad for each in history])
    ratios = torch.stack([each.update / each.weight for each in history])
    ratios[ratios == 0] = torch.nan  # the skipped step leaves a gap
    panels = figure.subplots(1, 2)
    for panel, values, title in zip(
        panels, (grads, ratios), ("Gradient norm", "Update / weight"), strict=True
    ):
        for name, column in zip(history[0].names, values.T, strict=True):
            if name.endswith("weight"):
                panel.semilogy(column, label=name, linewidth=1)
        panel.axvline(poisoned, color="gray", linestyle=":", zorder=0)
        panel.set(title=title, xlabel="Step")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=100)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", metavar="FILE", help="a picture to write, such as norms.png")
    parser.add_argument("--no-skipping", action="store_true", help="to see what the batch would do")
    args = parser.parse_args(argv)
    steps, poisoned = 200, 100

    torch.manual_seed(0)
    model, history = Model(), []
    optimizer = fusestep.AdamW(
        model.named_parameters(), lr=3e-3, track_norms=True, skip_spikes=None if args.no_skipping else 6.0
    )
    for step in range(steps):
        area, features = torch.randn(256, 1), torch.randn(256, 8)
        price = area + features[:, :4].sin().sum(1, keepdim=True) + 0.1 * torch.randn(256, 1)
        if step == poisoned:
            area *= 1000  # somebody has changed the unit
        loss = (model(area, features) - price).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        history.append(norms := optimizer.norms)
        if optimizer.step_skipped:
            growth = norms.grad / history[-2].grad
            print(
                f"Skipped step {step}. The gradient of {norms.names[growth.argmax()]} grew most.\n{norms}\n"
            )
        if step % 50 == 49:
            print(f"step {step}: loss {loss.item():.3f}")
    print(f"Steps skipped: {optimizer.skipped_steps}")
    if args.plot:
        draw(history, poisoned, args.plot)


if __name__ == "__main__":
    main()
