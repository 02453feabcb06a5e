"""Models from other people's packages, in small configurations. Each entry gives a model, a batch maker and a loss."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.real_models import import_timm

VOCABULARY, TOKENS, ROWS = 50, 12, 4


def from_timm(name, size=32, **options):
    def make():
        model = import_timm().create_model(name, num_classes=5, **options)
        return model, lambda: (torch.randn(ROWS, 3, size, size), torch.randint(5, (ROWS,))), classify

    return make


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def text(labels):
    tokens = torch.randint(3, VOCABULARY, (ROWS, TOKENS))
    mask = (torch.arange(TOKENS) < torch.randint(4, TOKENS, (ROWS, 1))).long()
    targets = torch.randint(2, (ROWS,)) if labels == "classes" else tokens.masked_fill(mask == 0, -100)
    return ({"input_ids": tokens, "attention_mask": mask, "labels": targets},)


def own_loss(model, inputs):
    return model(**inputs).loss


def from_transformers(family, head, make_batch, **sizes):
    def make():
        import transformers

        config = getattr(transformers, f"{family}Config")(**sizes)
        return getattr(transformers, f"{family}{head}")(config), make_batch, own_loss

    return make


ENCODER = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
WORDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def classes():
    return text("classes")


def words():
    return text("words")


def pictures():
    return ({"pixel_values": torch.randn(ROWS, 3, 32, 32), "labels": torch.randint(2, (ROWS,))},)


def sequences(make_model, call):
    def make():
        return make_model(), lambda: (torch.randn(6, ROWS, 8), torch.randn(6, ROWS, 8)), call

    return make


def recurrent(model, x, y):
    return F.mse_loss(model(x)[0], y)


def translate(model, x, y):
    return F.mse_loss(model(x, y, tgt_mask=nn.Transformer.generate_square_subsequent_mask(len(y))), x)


SMALL_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
ARCHITECTURES = {
    "resnet": from_timm("test_resnet"),
    "efficientnet": from_timm("test_efficientnet"),
    "efficientnet with group norm": from_timm("test_efficientnet_gn"),
    "convnext": from_timm("test_convnext"),
    "nfnet": from_timm("test_nfnet"),
    "byobnet": from_timm("test_byobnet"),
    "mambaout": from_timm("test_mambaout"),
    "timm vit": from_timm("vit_tiny_patch16_224", **SMALL_VIT),
    "deit": from_timm("deit3_small_patch16_224", **SMALL_VIT),
    "beit": from_timm("beit_base_patch16_224", **SMALL_VIT),
    "evonorm": from_timm("test_efficientnet_evos"),
    "swin": from_timm(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        embed_dim=16,
        depths=(2, 1),
        num_heads=(2, 2),
        drop_path_rate=0,
    ),
    "coatnet": from_timm("test_coatnet", 160),
    "mobilenet v3": from_timm("mobilenetv3_small_050", 64),
    "densenet": from_timm("densenet121", growth_rate=8, block_config=(2, 2)),
    "bert": from_transformers("Bert", "ForSequenceClassification", classes, **ENCODER, **WORDS),
    "roberta": from_transformers("Roberta", "ForMaskedLM", words, **ENCODER, **WORDS),
    "albert": from_transformers("Albert", "ForMaskedLM", words, embedding_size=16, **ENCODER, **WORDS),
    "distilbert": from_transformers(
        "DistilBert", "ForSequenceClassification", classes, dim=32, n_layers=2, n_heads=2, hidden_dim=64, **WORDS
    ),
    "gpt-2": from_transformers("GPT2", "LMHeadModel", words, n_embd=32, n_layer=2, n_head=2, n_positions=16, **WORDS),
    "t5": from_transformers(
        "T5",
        "ForConditionalGeneration",
        words,
        d_model=32,
        d_kv=16,
        d_ff=64,
        num_layers=2,
        num_heads=2,
        decoder_start_token_id=0,
        **WORDS,
    ),
    "llama": from_transformers("Llama", "ForCausalLM", words, num_key_value_heads=1, **ENCODER, **WORDS),
    "qwen 2": from_transformers("Qwen2", "ForCausalLM", words, num_key_value_heads=1, **ENCODER, **WORDS),
    "gpt-neox": from_transformers("GPTNeoX", "ForCausalLM", words, **ENCODER, **WORDS),
    "vit": from_transformers("ViT", "ForImageClassification", pictures, image_size=32, patch_size=8, **ENCODER),
    "transformer": sequences(lambda: nn.Transformer(8, 2, 1, 1, 16), translate),
    "lstm": sequences(lambda: nn.LSTM(8, 8, 2), recurrent),
    "gru": sequences(lambda: nn.GRU(8, 4, bidirectional=True), recurrent),
    "rnn": sequences(lambda: nn.RNN(8, 8), recurrent),
}


def pretrained_resnet():
    model = import_timm().create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=5)
    # In float32, rounding puts one of its millions of ReLU inputs on the other side of 0, and a gradient then jumps.
    return model.double(), lambda: (torch.randn(4, 3, 64, 64).double(), torch.randint(5, (4,))), classify


def pretrained_minilm():
    import transformers

    name = "sentence-transformers/all-MiniLM-L6-v2"
    return transformers.AutoModelForSequenceClassification.from_pretrained(name), classes, own_loss


PRETRAINED = {"resnet18": pretrained_resnet, "minilm": pretrained_minilm}


def without_dropout(model):
    """Dropout has bits of our own, so no step that uses it can agree with PyTorch's."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("drop" in name or (name == "p" and isinstance(module, nn.Dropout))):
                setattr(module, name, 0.0)
    return model.train()
