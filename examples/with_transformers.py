"""Trains with Transformers' Trainer, and leaves a checkpoint after each epoch."""

import torch
from tiny_task import arguments, counting, make_optimizer, tiny_gpt2
from transformers import Trainer, TrainingArguments

args = arguments(__doc__)
model = tiny_gpt2()
trainer = Trainer(
    model,
    TrainingArguments(
        args.out,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_grad_norm=0.5,
        lr_scheduler_type="cosine",
        warmup_steps=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        report_to="none",
    ),
    train_dataset=counting(),
    eval_dataset=counting(),
    # The Trainer makes the scheduler, and calls a schedule-free train() and eval().
    optimizers=(make_optimizer(args.optimizer, model), None),
)
trainer.train(resume_from_checkpoint=args.resume and str(args.resume))
torch.save(model.state_dict(), args.out / "final.pt")
