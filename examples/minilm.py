"""Fine-tuning all-MiniLM-L6-v2 to tell which package of Python's standard library a docstring comes from.

The pretrained file is loaded into wholestep's own layers, under a new head that trains faster than the body. Texts are
grouped by length, so two compiled steps serve them all. It needs `pip install huggingface-hub tokenizers`, and
downloads the model (90 MB) once.

python examples/minilm.py [--epochs N] [--texts N]
"""

import argparse
import ast
import random
import sysconfig
from pathlib import Path

import numpy as np

import wholestep as ws
from wholestep import data, metrics, nn, optim, train

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WORDS, PLACES, WIDTH, HEADS, DEPTH, EPS = 30522, 512, 384, 12, 6, 1e-12  # from the model's config.json
PACKAGES, BUCKETS, BATCH_SIZE = ("asyncio", "email", "logging", "unittest"), (16, 32), 16
NEW_NAMES = {
    "embeddings.word_embeddings": "words",
    "embeddings.position_embeddings": "places",
    "embeddings.token_type_embeddings": "segments",
    "embeddings.LayerNorm": "norm",
    "encoder.layer": "encoder.layers",
    "attention.self": "self_attn",
    "attention.output.dense": "self_attn.out_proj",
    "attention.output.LayerNorm": "norm1",
    "intermediate.dense": "linear1",
    "output.dense": "linear2",
    "output.LayerNorm": "norm2",
}


class Classifier(nn.Module):
    """BERT's encoder, with a linear layer on the mean of a text's tokens."""

    def __init__(self, classes: int) -> None:
        self.words, self.places, self.segments = (nn.Embedding(rows, WIDTH) for rows in (WORDS, PLACES, 2))
        self.norm = nn.LayerNorm(WIDTH, EPS)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.1, "gelu", EPS, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, DEPTH)
        self.head = nn.Linear(WIDTH, classes, weight_init=nn.init.zeros)

    def embed(self, tokens: ws.Array, is_real: ws.Array) -> ws.Array:
        x = self.words(tokens) + self.places.weight[: tokens.shape[1]] + self.segments.weight[0]
        x = self.encoder(self.norm(x), src_key_padding_mask=~is_real)
        return ws.where(is_real[..., None], x, 0).sum(axis=1) / is_real.sum(axis=1, keepdims=True)

    def __call__(self, text: data.Padded) -> ws.Array:
        return self.head(self.embed(text.values, text.mask))


def download(name: str) -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download(MODEL, name)


def pretrained(classes: int) -> Classifier:
    tensors = ws.load(download("model.safetensors"))
    for layer in range(DEPTH):  # BERT has three projections where MultiheadAttention has one
        for kind in ("weight", "bias"):
            prefix = f"encoder.layer.{layer}.attention.self"
            parts = [tensors.pop(f"{prefix}.{part}.{kind}") for part in ("query", "key", "value")]
            tensors[f"{prefix}.in_proj_{kind}"] = ws.concat(parts)
    left_out = ["head", "pooler", "embeddings.position_ids"]
    model, report = ws.load_partial(tensors, like=Classifier(classes), rename=NEW_NAMES, skip=left_out)
    print(report)
    return model


def docstrings() -> list[tuple[str, int]]:
    """The first paragraph of each different docstring in the packages, with the number of its package."""
    labels = {}
    for label, package in enumerate(PACKAGES):
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and (text := ast.get_docstring(node)):
                    labels[text.partition("\n\n")[0]] = label
    return list(labels.items())


def tokenized(examples: list[tuple[str, int]]) -> tuple[data.Ragged, np.ndarray]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(download("tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(BUCKETS[-1])
    texts, labels = zip(*examples, strict=True)
    return data.Ragged([tokenizer.encode(text).ids for text in texts]), np.array(labels)


def loss_fn(model: Classifier, text: data.Padded, labels: ws.Array) -> tuple[ws.Array, ws.Array]:
    logits = model(text)
    return nn.cross_entropy(logits, labels), logits


def main(epochs: int = 3, texts: int | None = None, seed: int = 0) -> float:
    """Train on four fifths of the texts, and return the accuracy on the others."""
    ws.random.seed(seed)
    examples = docstrings()
    random.Random(seed).shuffle(examples)
    examples = examples[:texts]
    held_out = len(examples) // 5
    validation = data.batches(tokenized(examples[:held_out]), held_out, buckets=BUCKETS[-1:])
    batches = data.batches(tokenized(examples[held_out:]), BATCH_SIZE, shuffle=True, drop_last=True, buckets=BUCKETS)

    def adamw(peak: float) -> optim.Optimizer:
        steps = epochs * len(batches)
        return optim.adamw(optim.warmup_cosine_decay_schedule(0.0, peak, steps // 10, steps), weight_decay=0.01)

    optimizer = optim.chain(optim.clip_by_global_norm(1.0), optim.partition({"head": adamw(1e-2), "*": adamw(1e-4)}))
    state = ws.TrainState.create(
        pretrained(len(PACKAGES)), optimizer, seed=seed, metrics={"accuracy": metrics.Accuracy()}
    )
    trainer = ws.Trainer(loss_fn, callbacks=[train.EarlyStopping("val/accuracy", restore_best_weights=True)])
    _, history = trainer.fit(state, batches, epochs=epochs, validation=validation)
    accuracy = max(row["val/accuracy"] for row in history)
    print(f"best accuracy on {held_out} held-out docstrings: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--texts", type=int, help="how many docstrings to use; by default all")
    arguments = parser.parse_args()
    main(arguments.epochs, arguments.texts)
