"""Prints the cosine similarities of sentences, from all-MiniLM-L6-v2 under `fm.jit`.

pip install ".[examples]"
python examples/embed.py "A cat sits on the mat." "A kitten rests on a rug." "Rates rose."
"""

import argparse
import sys

import minilm
import numpy as np
from tokenizers import Tokenizer

MOST_TOKENS = 256  # The model's own limit; a longer sentence is cut.
BATCH = 32


def tokenise(model, sentences):
    """Token ids and their mask, padded to the longest sentence."""
    tokenizer = Tokenizer.from_file(str(minilm.find(model, "tokenizer.json")))
    tokenizer.enable_truncation(MOST_TOKENS)
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(sentences)
    return np.array([e.ids for e in encodings]), np.array([e.attention_mask for e in encodings])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="+", metavar="SENTENCE")
    parser.add_argument("--model", default=minilm.NAME, help="a Hugging Face name, or a folder")
    parser.add_argument("--save", metavar="FILE.npy", help="also write the embeddings there")
    arguments = parser.parse_args()
    sentences = arguments.sentences

    try:
        config, weights = minilm.load(arguments.model)
        ids, mask = tokenise(arguments.model, sentences)
    except Exception as error:  # The hub, safetensors and tokenizers have no error type in common.
        sys.exit(f"cannot load {arguments.model}: {error}")

    encode = minilm.compiled(config, weights)
    starts = range(0, len(sentences), BATCH)
    embeddings = np.concatenate([encode(ids[n : n + BATCH], mask[n : n + BATCH]) for n in starts])

    for similarities, sentence in zip(embeddings @ embeddings.T, sentences, strict=True):
        print(*(f"{similarity:7.4f}" for similarity in similarities), "", sentence)
    if arguments.save:
        np.save(arguments.save, embeddings)


if __name__ == "__main__":
    main()
