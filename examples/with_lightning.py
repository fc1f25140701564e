"""Trains with Lightning, and leaves a checkpoint after each epoch."""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from tiny_task import arguments, counting, make_optimizer, tiny_gpt2
from torch.utils.data import DataLoader


class Counter(lightning.LightningModule):
    def __init__(self, optimizer_name):
        super().__init__()
        self.model, self.optimizer_name = tiny_gpt2(), optimizer_name

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("loss", self.model(**batch).loss, prog_bar=True)

    def configure_optimizers(self):
        optimizer = make_optimizer(self.optimizer_name, self.model)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    # Lightning never calls a schedule-free optimizer's train() and eval() itself.
    def on_train_batch_start(self, batch, index):
        self.call_optimizers("train")

    def on_validation_start(self):
        self.call_optimizers("eval")

    def call_optimizers(self, method):
        for optimizer in self.trainer.optimizers:
            if hasattr(optimizer, method):
                getattr(optimizer, method)()


args = arguments(__doc__)
module = Counter(args.optimizer)
trainer = lightning.Trainer(
    max_epochs=2,
    accumulate_grad_batches=2,
    gradient_clip_val=0.5,
    callbacks=[ModelCheckpoint(args.out, "{epoch}", save_top_k=-1)],
    logger=False,
)
batches = DataLoader(counting(), batch_size=4)
trainer.fit(module, batches, batches, ckpt_path=args.resume)
torch.save(module.model.state_dict(), args.out / "final.pt")
