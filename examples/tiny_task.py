"""The model, data, optimizer and command line that the three trainer examples share."""

import argparse
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

from optgen import optim

VOCABULARY, LENGTH = 32, 8


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("out", type=Path, help="folder for checkpoints and final.pt")
    parser.add_argument("--optimizer", default="AdamW", help="a name, such as Muon")
    parser.add_argument("--resume", type=Path, help="a checkpoint of an earlier run")
    return parser.parse_args()


def tiny_gpt2():
    torch.manual_seed(0)
    sizes = {"n_positions": LENGTH, "n_embd": 16, "n_layer": 1, "n_head": 2}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(**sizes, **no_dropout, **tokens))


def counting():
    """Sequences that count upwards, each from another start."""
    rows = (torch.arange(VOCABULARY)[:, None] + torch.arange(LENGTH)) % VOCABULARY
    return [{"input_ids": row, "labels": row} for row in rows]


def make_optimizer(name, model):
    chosen = optim.get(name)
    if chosen is not optim.Muon:
        return chosen(model.parameters(), lr=1e-2)
    hidden = [p for p in model.transformer.h.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if p not in set(hidden)]
    return optim.Combined(optim.Muon(hidden, lr=2e-2), optim.AdamW(rest, lr=1e-2))
