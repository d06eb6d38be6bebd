"""Small training jobs of each framework. Each saves as it goes, can resume, and returns its last weights."""

import os
import sys
import tempfile
from pathlib import Path

import deepspeed
import lightning
import peft
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from tests.checkpoints.making import pretrained

SAVE_EVERY, STEPS = 4, 16


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64))


def batch(step):
    return torch.randn(2, 64, generator=torch.Generator().manual_seed(step))


def trainer_job(folder, resume, saving, lora=False):
    class Trainer(transformers.Trainer):
        def _save_checkpoint(self, *arguments):
            with saving(self.state.global_step):
                super()._save_checkpoint(*arguments)

    torch.manual_seed(0)
    # With dropout, the result depends on the random state too.
    model = pretrained("LlamaForCausalLM", num_hidden_layers=1, intermediate_size=256, attention_dropout=0.2)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "up_proj"]))
    data = [{"input_ids": torch.arange(8) + at, "labels": torch.arange(8) + at} for at in range(STEPS)]
    arguments = {"max_steps": STEPS, "save_steps": SAVE_EVERY, "per_device_train_batch_size": 1, "save_total_limit": 2}
    arguments |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "learning_rate": 0.01}
    Trainer(model, transformers.TrainingArguments(folder, **arguments), train_dataset=data).train(resume)
    return model.state_dict()


def lora_job(folder, resume, saving):
    return trainer_job(folder, resume, saving, lora=True)


def dcp_job(folder, resume, saving):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())

    class AppState:
        step = 0

        def state_dict(self):
            return dict(zip(("model", "optim", "step"), (*get_state_dict(model, optimizer), self.step), strict=True))

        def load_state_dict(self, state):
            set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
            self.step = state["step"]

    app = AppState()
    if resume:
        dcp.load({"app": app}, checkpoint_id=resume)
    for app.step in range(app.step + 1, STEPS + 1):  # noqa: B020
        model(batch(app.step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if app.step % SAVE_EVERY == 0:
            with saving(app.step):
                dcp.save({"app": app}, checkpoint_id=f"{folder}/step-{app.step}")
    return model.state_dict()


def deepspeed_job(folder, resume, saving):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    rendezvous = tempfile.mkdtemp(dir=Path(folder).parent)
    torch.distributed.init_process_group("gloo", init_method=f"file://{rendezvous}/file", rank=0, world_size=1)
    # Its shared-memory collectives would be compiled on first use; gloo's give the same checkpoint.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")
    model = network()
    zero = {"stage": 2, "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    if resume:
        engine.load_checkpoint(Path(resume).parent, Path(resume).name)
    while engine.global_steps < STEPS:
        engine.backward(engine(batch(engine.global_steps)).square().mean())
        engine.step()
        if engine.global_steps % SAVE_EVERY == 0:
            with saving(engine.global_steps):
                engine.save_checkpoint(folder)
    return model.state_dict()


def lightning_job(folder, resume, saving):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, *_):
            return self.net(batch(self.global_step)).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    class Trainer(lightning.Trainer):
        def save_checkpoint(self, *arguments, **options):
            with saving(self.global_step):
                super().save_checkpoint(*arguments, **options)

    # Lightning writes a temporary file and moves it, and a kill would leave that behind.
    tempfile.tempdir = str(Path(folder).parent)
    module, every_epoch = Module(), lightning.pytorch.callbacks.ModelCheckpoint(save_top_k=-1)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = Trainer(default_root_dir=folder, max_epochs=STEPS // SAVE_EVERY, callbacks=[every_epoch], **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(range(SAVE_EVERY)), ckpt_path=resume)
    return module.state_dict()
