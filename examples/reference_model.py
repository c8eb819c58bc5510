"""A small language model with its attention written out, in bf16. ported_model.py is the same model, fused."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50, bias=False)
        self.q, self.k, self.v = (nn.Linear(16, 16, bias=False) for _ in range(3))

    def forward(self, tokens):
        x = self.embed(tokens)
        normal = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        scores = self.q(normal) @ self.k(normal).mT / 4
        scores = scores.masked_fill(torch.ones_like(scores).tril() == 0, -torch.inf)
        return self.head(x + scores.softmax(-1) @ self.v(normal))


torch.manual_seed(0)
model, sentences = Model().bfloat16(), torch.randint(50, (8, 12))
if __name__ == "__main__":
    with torch.no_grad():
        print(model(sentences).argmax(-1))
