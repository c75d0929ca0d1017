"""Tiny trainings with the Trainer and with Accelerate."""

import os

import accelerate
import torch
import torch._dynamo  # which an optimizer would import in each fork
import torch.distributed
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import runstore.store
from runstore.integrations.accelerate import RunstoreTracker
from runstore.integrations.transformers import RunstoreCallback
from tests.system.trainings.forking import die


def die_together():
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    die()


class Killer(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self.step:
            die_together()


def train(id="r", at=None, test=False):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(16, (16, 8))]
    arguments = TrainingArguments(
        output_dir=id,
        run_name="tiny",
        hub_token="hf_not_to_be_stored",
        use_cpu=True,
        max_steps=12,
        per_device_train_batch_size=2,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=4,
        report_to="none",
        disable_tqdm=True,
    )
    callback = RunstoreCallback(id=id, capture=False)
    trainer = Trainer(
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=data,
        eval_dataset=data[:4],
        callbacks=[callback, Killer(at)],
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(id) if os.path.isdir(id) else None)
    callback.run.log({"note": f"from rank {arguments.process_index}"}, 0)
    if test:
        trainer.predict(data[:4])


def loop(id="r", at=None, first=1, evaluate="before"):
    """Steps count from `first`, and evaluation is "before" or "after" saving."""
    torch.manual_seed(0)
    tracker = RunstoreTracker(id=id, capture=False)
    accelerator = accelerate.Accelerator(cpu=True, log_with=tracker)
    accelerator.init_trackers("toy", config={"lr": 0.01})
    model = torch.nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01))
    saved = sorted(map(int, os.listdir(id))) if os.path.isdir(id) else []
    if start := max(saved, default=0):
        accelerator.load_state(f"{id}/{start}")
    tracker.run.rewind(start)
    for done in range(start + 1, 13):
        if done - 1 == at:
            die_together()
        step, batch = done - 1 + first, torch.randn(8, 4)
        accelerator.backward(loss := (model(batch) - batch.sum(1, keepdim=True)).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        accelerator.log({"loss": loss}, step)
        if done % 4 == 0 and evaluate == "after":
            accelerator.save_state(f"{id}/{done}")
        if done % 2 == 0:
            accelerator.log({"val": sum(p.sum() for p in model.parameters())}, step)
        if done % 4 == 0 and evaluate == "before":
            accelerator.save_state(f"{id}/{done}")
    tracker.log_images({"samples": torch.zeros(2, 3, 5, 5)}, 12)
    assert isinstance(tracker.tracker, runstore.Run)
    accelerator.end_training()
    assert not accelerator.is_main_process or runstore.open().run(id).status == "finished"
