"""Teach a Hugging Face language model to draw: captioned pictures in, a sheet of samples out.

pip install transformers
python examples/text_to_image.py photos/ out/ "a red flower" "a bowl of soup"
"""

import itertools
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import vqtok


def main(photos, out, prompts=(), model="distilbert/distilgpt2", size=96, steps=100, samples=4):
    torch.manual_seed(0)
    out, pack = Path(out), Path(out, "pack")
    result = vqtok.encode_files(photos, pack, model="f16-v2", pack=True, size=size, flip=True)
    for problem in result.failed:
        print(problem, file=sys.stderr)
    if not result.captioned:
        sys.exit(f"{photos}: has no captions. Put a.txt beside a.jpg, or add a metadata.csv.")
    tokenizer = vqtok.load(pack)

    # The vocabulary becomes: the words, a token that starts a picture, and the image tokens.
    words = AutoTokenizer.from_pretrained(model)
    start, offset = len(words), len(words) + 1
    lm = AutoModelForCausalLM.from_pretrained(model).to(tokenizer.device)
    lm.resize_token_embeddings(offset + tokenizer.codebook_size, mean_resizing=False)
    with torch.no_grad():  # similar codes start with similar embeddings, and share what is learnt
        table, codes = lm.get_input_embeddings().weight, tokenizer.codebook
        mix = torch.randn(codes.shape[1], table.shape[1]).to(table) / codes.norm(dim=1).mean()
        table[offset:] = table[:start].mean(0) + table[:start].std() * (codes - codes.mean(0)) @ mix

    def prompt(text):
        return [*words(text).input_ids[:24], start]

    dataset = vqtok.TokenDataset(pack, split="train", offset=offset)
    shape = dataset[0]["tokens"].shape
    epochs = itertools.repeat(DataLoader(dataset, batch_size=8, shuffle=True))
    optimizer, losses = torch.optim.AdamW(lm.train().parameters(), 3e-4, fused=True), []
    for batch in itertools.islice(itertools.chain.from_iterable(epochs), steps):
        pairs = zip(batch["caption"], batch["tokens"].flatten(1).tolist(), strict=True)
        rows = [torch.tensor(prompt(caption) + tokens) for caption, tokens in pairs]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(lm.device)
        # Only the image tokens are scored. The padding comes after them, so it needs no mask.
        loss = lm(ids, labels=ids.where(ids >= offset, -100)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if len(losses) % 20 == 0:
            print(f"step {len(losses)}: loss {sum(losses[-20:]) / 20:.2f}")

    prompts, pictures = prompts or batch["caption"][:4], []
    for text in prompts:
        ids = torch.tensor([prompt(text)] * samples, device=lm.device)
        ids = lm.eval().generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=True,
            top_k=0,
            max_new_tokens=shape.numel(),
            suppress_tokens=list(range(offset)),
            pad_token_id=start,
        )
        pictures.append(tokenizer.decode_batch(ids[:, -shape.numel() :], shape, offset=offset))
    vqtok.contact_sheet(torch.cat(pictures), columns=samples).save(out / "sheet.png")
    print(f"{out / 'sheet.png'}: a row for each of {', '.join(map(repr, prompts))}")
    return losses


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2], sys.argv[3:])
