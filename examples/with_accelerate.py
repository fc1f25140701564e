"""Trains with Accelerate, and leaves a checkpoint after each epoch."""

import torch
from accelerate import Accelerator
from tiny_task import arguments, counting, make_optimizer, tiny_gpt2
from torch.utils.data import DataLoader

EPOCHS, STEPS = 2, 8

args = arguments(__doc__)
accelerator = Accelerator(gradient_accumulation_steps=2)
model = tiny_gpt2()
optimizer = make_optimizer(args.optimizer, model)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
model, optimizer, scheduler, batches = accelerator.prepare(
    model, optimizer, scheduler, DataLoader(counting(), batch_size=4, shuffle=True)
)

done = 0
if args.resume:
    accelerator.load_state(args.resume)
    done = int(args.resume.name.removeprefix("epoch-"))
for epoch in range(done + 1, EPOCHS + 1):
    optimizer.train()  # Accelerate passes this and eval() on to a class that has them.
    for batch in batches:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    optimizer.eval()
    accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}")
    accelerator.save_state(args.out / f"epoch-{epoch}")
accelerator.save(accelerator.get_state_dict(model), args.out / "final.pt")
