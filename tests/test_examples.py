"""The programs in examples/, at a small size."""

import runpy

import tokenizers
import transformers
from conftest import ROOT, save_photo, write_files
from PIL import Image


def test_the_next_token_example():
    for seed in range(12):
        save_photo(f"photos/{('cup', 'saucer')[seed % 2]}/{seed}.png", seed=seed)
    example = runpy.run_path(str(ROOT / "examples" / "next_token.py"))
    losses = example["main"]("photos", "out", size=32, steps=30, samples=3)
    assert losses[-1] < losses[0] - 1
    assert Image.open("out/sheet.png").size == (3 * 36 + 4, 2 * 36 + 4)


def test_the_text_to_image_example_with_a_tiny_random_model():
    for seed in range(8):
        save_photo(f"photos/{seed}.png", seed=seed)
        write_files("photos", {f"{seed}.txt": ("a cup", "a red saucer", "")[seed % 3]})
    vocabulary = {word: n for n, word in enumerate(["?", "a", "cup", "red", "saucer"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained("lm")
    shape = {"vocab_size": 5, "n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("lm")

    example = runpy.run_path(str(ROOT / "examples" / "text_to_image.py"))
    losses = example["main"]("photos", "out", ["a cup", "tea"], "lm", size=32, steps=40, samples=3)
    assert losses[-1] < losses[0] - 0.5
    assert Image.open("out/sheet.png").size == (3 * 36 + 4, 2 * 36 + 4)
