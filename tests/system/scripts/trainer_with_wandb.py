"""A Trainer that reports to wandb, and is killed after the step that is given."""

import os
import sys

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().mean()}


class Killer(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == int(sys.argv[1]):
            os._exit(0)


os.environ.update(WANDB_RUN_ID="r", WANDB_RESUME="allow")
torch.manual_seed(0)
data = [{"x": row, "labels": row.sum(0, keepdim=True)} for row in torch.randn(16, 2)]
resumes = os.path.isdir("out")
arguments = TrainingArguments(
    "out",
    use_cpu=True,
    max_steps=8,
    per_device_train_batch_size=2,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=2,
    save_steps=4,
    report_to="wandb",
    disable_tqdm=True,
)
trainer = Trainer(Model(2, 1), arguments, None, data, data[:4], callbacks=[Killer()])
trainer.train(resume_from_checkpoint=resumes)
