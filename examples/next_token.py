"""From class folders to a class-conditioned image model, and a sheet of its samples.

python examples/next_token.py photos/ out/    # photos/cat/…, photos/dog/…
"""

import itertools
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import vqtok


class Transformer(nn.Module):
    """It reads a class token and then image tokens, and predicts each next image token."""

    def __init__(self, codebook, classes, length, width=128):
        super().__init__()
        # Tokens are read and scored through their codes, so that similar ones share what is learnt.
        self.register_buffer("codes", (codebook - codebook.mean(0)) / codebook.std(0))
        self.read, self.score = (
            nn.Sequential(nn.Linear(codebook.shape[1], width), nn.GELU(), nn.Linear(width, size))
            for size in (width, 32)
        )
        self.classes = nn.Embedding(classes, width)
        self.positions = nn.Parameter(0.1 * torch.randn(length, width))
        layer = nn.TransformerEncoderLayer(
            width, 4, 4 * width, 0.0, batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, 3, nn.LayerNorm(width), False)
        self.query = nn.Linear(width, 32)

    def forward(self, labels, tokens):
        """(N,) and (N, L) -> (N, L + 1, 32) queries."""
        x = torch.cat([self.classes(labels)[:, None], self.read(self.codes[tokens])], 1)
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.query(self.layers(x + self.positions[: x.shape[1]], mask, is_causal=True))

    def logits(self, queries):
        return queries @ self.score(self.codes).T

    @torch.no_grad()
    def sample(self, labels):
        tokens = labels.new_empty(len(labels), 0)
        for _ in self.positions:
            chances = (self.logits(self(labels, tokens)[:, -1]) / 0.8).softmax(-1)
            tokens = torch.cat([tokens, chances.multinomial(1)], 1)
        return tokens


def main(photos, out, size=96, steps=800, samples=6):
    torch.manual_seed(0)
    out, pack = Path(out), Path(out, "pack")
    # The full name pins the model for as long as the tokens are kept. A rerun finds the work done.
    result = vqtok.encode_files(
        photos, pack, model="f16-v2", pack=True, size=size, flip=True, crops=3
    )
    for problem in result.failed:
        print(problem, file=sys.stderr)
    dataset = vqtok.TokenDataset(pack, split="train")  # a random view of each picture
    if not dataset.classes:
        sys.exit(f"{photos}: has no classes. Put each one's pictures in a folder of its own.")
    shape = tuple(dataset[0]["tokens"].shape)

    # One more class stands for pictures without a label, which have -1.
    classes = len(dataset.classes)
    tokenizer = vqtok.load(pack, "cpu")
    model = Transformer(tokenizer.codebook, classes + 1, shape[0] * shape[1])
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps)
    epochs = itertools.repeat(DataLoader(dataset, batch_size=8, shuffle=True))
    losses = []
    for batch in itertools.islice(itertools.chain.from_iterable(epochs), steps):
        tokens = batch["tokens"].flatten(1)  # (N, h × w), row by row
        logits = model.logits(model(batch["label"] % (classes + 1), tokens[:, :-1]))
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if len(losses) % 100 == 0:
            print(f"step {len(losses)}: loss {np.mean(losses[-100:]):.2f}")

    shown = dataset.classes[:samples]
    tokens = model.eval().sample(torch.arange(len(shown)).repeat_interleave(samples))
    vqtok.contact_sheet(tokenizer.decode_batch(tokens, shape), samples).save(out / "sheet.png")
    print(f"{out / 'sheet.png'}: {samples} samples each of {', '.join(shown)}")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:3])
