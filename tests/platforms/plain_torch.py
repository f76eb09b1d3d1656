"""A program that knows only torch. It fails unless `run --state-format int8` has replaced its optimizer."""

import torch

torch.manual_seed(0)
model, x = torch.nn.Linear(128, 64), torch.randn(16, 128)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
losses = []
for _ in range(20):
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

state_bytes = sum(each.nbytes for each in optimizer.state[model.weight].values())
print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}, with {state_bytes} bytes of state")
assert losses[-1] < losses[0] / 2
assert state_bytes < 3 * model.weight.numel(), "the state is not in int8"
