"""A small byte-level GPT, and real text to train it on."""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional


class Corpus:
    """The language reference that ships with Python, as bytes. Every tenth topic is held out."""

    def __init__(self) -> None:
        texts = [topics[name].encode() for name in sorted(topics)]
        self.training, self.validation = (
            torch.tensor(list(b"".join(text for i, text in enumerate(texts) if (i % 10 == 9) == held_out)))
            for held_out in (False, True)
        )

    def batch(self, size: int, context: int, generator: torch.Generator, validation: bool = False) -> Tensor:
        """`size` windows of `context` + 1 bytes."""
        text = self.validation if validation else self.training
        starts = torch.randint(len(text) - context, (size, 1), generator=generator)
        return text[starts + torch.arange(context + 1)]


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(1, width // 32)
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.before_attention(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(self.before_mlp(x))
        return result


class GPT(nn.Module):
    def __init__(self, width: int, depth: int, context: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(depth)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 256)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(
            self.blocks(self.tokens(tokens) + self.positions.weight[: tokens.shape[1]])
        )
        return logits

    def loss(self, windows: Tensor) -> Tensor:
        """Of predicting each next byte.

        It computes in fp32 whatever the weights are stored in, as many processors have no bf16 products.
        """
        weights = {name: weight.float() for name, weight in self.named_parameters()}
        logits = torch.func.functional_call(self, weights, windows[:, :-1])
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
