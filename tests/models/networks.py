"""Small instances of real architectures."""

import torch
from torch import nn

_BLOCKS = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def transformer(kind, head="ForCausalLM"):
    import transformers

    if kind == "GPT2":
        config = transformers.GPT2Config(
            vocab_size=50,
            n_embd=16,
            n_layer=2,
            n_head=2,
            bos_token_id=0,
            eos_token_id=0,
        )
        return transformers.GPT2LMHeadModel(config)
    experts = {"num_local_experts": 4} if kind == "Mixtral" else {}
    config = getattr(transformers, f"{kind}Config")(**_BLOCKS, **experts)
    return getattr(transformers, kind + head)(config)


def language_loss(model):
    tokens = torch.arange(32).view(2, 16)
    return model(input_ids=tokens, labels=tokens).loss


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.Tanh(),
        nn.Flatten(2),
        nn.Conv1d(8, 6, 2),
        nn.Flatten(),
        nn.Linear(48, 12),
        nn.Tanh(),
        nn.Linear(12, 4),
    )


def image_loss(model):
    images = torch.randn(8, 3, 5, 5, generator=torch.Generator().manual_seed(0))
    logits = model(images.to(next(model.parameters()).dtype))
    return nn.functional.cross_entropy(logits, torch.arange(8) % 4)


def names_where(optimizer, **keys):
    groups = (g for g in optimizer.param_groups if keys.items() <= g.items())
    return {name for group in groups for name in group["param_names"]}
