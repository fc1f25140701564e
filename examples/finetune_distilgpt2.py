"""Fine-tunes distilgpt2 on Python's own help pages, with torch's AdamW and with optgen's.

Both runs see the same batches and the same dropout. The model is a 350 MB download.
"""

import argparse
import time
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from optgen import optim

MODEL = "distilbert/distilgpt2"


def batches_of_text(steps, size, length):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(
        tokenizer("\n".join(topics.values()), verbose=False).input_ids
    )
    random = torch.Generator().manual_seed(0)
    starts = torch.randint(len(tokens) - length, (steps, size, 1), generator=random)
    return tokens[starts + torch.arange(length)]


def finetune(optimizer_class, batches):
    """The loss of each step, and the seconds that the optimizer took in it."""
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = optimizer_class(model.parameters(), lr=5e-5)
    torch.manual_seed(0)
    losses, seconds = [], []
    for batch in batches:
        loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        start = time.perf_counter()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
    args = parser.parse_args()
    if min(args.steps, args.batch_size, args.length - 1) < 1 or args.length > 1024:
        parser.error("--steps and --batch-size must be positive, --length 2 to 1024")

    batches = batches_of_text(args.steps, args.batch_size, args.length)
    runs = {
        "torch": finetune(torch.optim.AdamW, batches),
        "optgen": finetune(optim.AdamW, batches),
    }
    print("step", *(f"{name:>9}" for name in runs))
    for step in range(args.steps):
        print(f"{step + 1:4}", *(f"{losses[step]:9.5f}" for losses, _ in runs.values()))
    for name, (_, seconds) in runs.items():
        print(
            f"{name}: {sum(seconds):.2f} s in the optimizer, "
            f"of which {seconds[0]:.2f} s in the first step"
        )


if __name__ == "__main__":
    main()
