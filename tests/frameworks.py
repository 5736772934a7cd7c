"""Run by torchrun for test_sampler.py. Each rank notes the names in its batches of two epochs."""

import json
import os
import sys
from pathlib import Path

import accelerate
import lightning
import torch
from torch.utils.data import DataLoader

import vqtok


def loader():
    dataset = vqtok.TokenDataset(sys.argv[1])
    return DataLoader(dataset, batch_sampler=vqtok.BucketSampler(dataset, 3, seed=7))


def epochs(batches, set_epoch=lambda epoch: None):
    found = []
    for epoch in range(2):
        set_epoch(epoch)
        found.append([batch["name"] for batch in batches])
    return found


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), [[], []]

    def training_step(self, batch):
        self.seen[self.current_epoch].append(batch["name"])
        return self.layer(torch.ones(1)).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return loader()


def fit(batches=None, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    model = Model()
    lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet, **options).fit(model, batches)
    return model.seen


early = loader()  # before there is a process group
seen = {"lightning alone": fit(devices=1, strategy="single_device")}
accelerator = accelerate.Accelerator(cpu=True)
prepared = accelerator.prepare(loader())
fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
fabric.launch()
seen |= {
    "plain": epochs(early, early.batch_sampler.set_epoch),
    "accelerate": epochs(prepared),
    "accelerate's length": len(prepared),
    "unprepared": epochs(unprepared := loader(), unprepared.batch_sampler.set_epoch),
    "lightning's hook": fit(devices=2),
    "lightning's argument": fit(early, devices=2),
    "lightning hands off": fit(early, devices=2, use_distributed_sampler=False),
    "fabric": epochs(fabric.setup_dataloaders(loader())),
}
Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
