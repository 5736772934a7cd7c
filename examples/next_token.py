"""From a folder of images to batches for a next-token model.

python examples/next_token.py photos/ pack/
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

import vqtok


def main(photos, pack, size=256, epochs=1):
    # One size for every image, so that grids stack. A second run finds the work done.
    result = vqtok.encode_files(photos, pack, model="f16", pack=True, size=size)
    for problem in result.failed:
        print(problem, file=sys.stderr)
    dataset = vqtok.TokenDataset(pack)
    loader = DataLoader(dataset, batch_size=8, shuffle=True)

    # A bigram model stands in for your transformer. One extra token starts each image.
    start = dataset.codebook_size
    model = nn.Sequential(nn.Embedding(start + 1, 64), nn.Linear(64, dataset.codebook_size))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = []
    for _ in range(epochs):
        for batch in loader:  # batch["name"] and batch["caption"] are lists of strings
            targets = batch["tokens"].flatten(1)  # (N, h × w), row by row
            inputs = nn.functional.pad(targets[:, :-1], (1, 0), value=start)
            loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            print(f"loss {losses[-1]:.3f}")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:3])
