"""Tiny trainings with the Trainer, TRL and Accelerate, whose checkpoints are in the store."""

import os
import time
import warnings

import accelerate
import datasets
import peft
import tokenizers
import torch
import torch._dynamo  # which an optimizer would import in each fork
import transformers
from transformers import EarlyStoppingCallback, GPT2Config, GPT2LMHeadModel, Trainer
from transformers.trainer_utils import get_last_checkpoint
from trl import SFTConfig, SFTTrainer

import runstore.store
from runstore.integrations import accelerate as for_accelerate
from runstore.integrations.transformers import RunstoreCallback, store_checkpoints
from tests.support import wait_until
from tests.system.trainings.with_hugging_face import Killer, die_together

os.environ.pop("RUNSTORE_CHECK_RESUME", None)  # and a warning fails the script

# An epoch has 5 updates, of which the last is short. Saves fall inside windows of logging.
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 12,
    "learning_rate": 0.01,
    "warmup_steps": 2,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "logging_steps": 3,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 4,
    "report_to": "runstore",
    "disable_tqdm": True,
}


def _model():
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    config.bos_token_id = config.eos_token_id = config.pad_token_id = 0
    return GPT2LMHeadModel(config)


def _rows():
    count = 18 * int(os.environ.get("WORLD_SIZE", "1"))
    return torch.randint(1, 16, (count, 8), generator=torch.Generator().manual_seed(0))


def _noisy_batch(rows):
    """Masks tokens at random, as the collator of masked language modelling does."""
    tokens = torch.stack([row["input_ids"] for row in rows])
    return {"input_ids": tokens * (torch.rand(tokens.shape) > 0.3), "labels": tokens}


def _trainer(id, callbacks=(), compute_metrics=None, data_collator=None, **settings):
    data = [{"input_ids": row, "labels": row} for row in _rows()]
    arguments = transformers.TrainingArguments(id, **SETTINGS | settings)
    return Trainer(
        _model(),
        arguments,
        train_dataset=data,
        eval_dataset=data[:4],
        callbacks=list(callbacks),
        compute_metrics=compute_metrics,
        data_collator=data_collator,
    )


def _leave_weights(id, model):
    if os.environ.get("RANK", "0") == "0":
        torch.save(model.state_dict(), f"{id}.pt")


class AwaitsRemote(transformers.TrainerCallback):
    def __init__(self, id, remote):
        self.id, self.remote = id, remote

    def on_save(self, args, state, control, **_):
        for _ in range(600):
            try:
                runstore.open(self.remote).run(self.id).checkpoint(state.global_step)
                return
            except (KeyError, FileNotFoundError):
                time.sleep(0.05)
        raise TimeoutError


def train(
    id="r", at=None, init=(), patience=None, resume=None, stored=True, noisy=False, **settings
):
    """With `patience`, the metric "score" is at its highest at step 4."""
    init, callbacks = dict(init), [Killer(at)]
    if noisy:
        settings["data_collator"] = _noisy_batch
    if patience:
        callbacks.append(EarlyStoppingCallback(patience))
        settings |= {"load_best_model_at_end": True, "metric_for_best_model": "score"}
        settings["compute_metrics"] = lambda _: {"score": -abs(trainer.state.global_step - 4)}
    if at and "remote" in init:
        callbacks.append(AwaitsRemote(id, init["remote"]))
    os.environ["RUNSTORE_RUN_ID"] = id
    trainer = _trainer(id, callbacks, **settings)
    torch.manual_seed(trainer.args.process_index)  # so that each rank needs its own generators
    if stored:
        store_checkpoints(trainer, capture=False, **init)
    output = trainer.train(resume)
    _leave_weights(id, trainer.model)
    return output


def tolerant_train():
    warnings.filterwarnings("ignore", message="runstore: falling back to the checkpoint at step 4")
    train()


def train_and_load(id="r"):
    output = train(id)
    assert output.training_loss == runstore.open().metrics("train/train_loss", runs=id)["value"][-1]
    runstore.open().run(id).checkpoint().load_into(model=(model := _model()))
    _leave_weights("loaded", model)


def with_both():
    callback = RunstoreCallback(id="r", project="mine", capture=False)
    _trainer("r", [callback], max_steps=3).train()


def with_all_trackers():
    assert "runstore" not in transformers.TrainingArguments("r", report_to="all").report_to
    chosen = accelerate.tracking.filter_trackers("all", "logs")
    assert "runstore" not in map(str, chosen)


def refused(because, kind=None, **settings):
    trainer = _trainer("r", **settings)
    if kind:
        trainer.accelerator.state.distributed_type = accelerate.DistributedType(kind)
    try:
        store_checkpoints(trainer, id="r")
    except runstore.Error as error:
        assert because in str(error)  # noqa: PT017
    else:
        raise AssertionError


def fine_tune(id="r", at=None, stored=True):
    os.environ["RUNSTORE_RUN_ID"] = id
    words = tokenizers.models.WordLevel({str(number): number for number in range(16)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="0", pad_token="0"
    )
    data = datasets.Dataset.from_dict({"input_ids": _rows().tolist()})
    trainer = SFTTrainer(
        _model(),
        SFTConfig(id, **SETTINGS, project="tuning"),
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True),
        callbacks=[Killer(at)],
    )
    if stored:
        store_checkpoints(trainer, capture=False)
    trainer.train(None if stored else get_last_checkpoint(id))
    _leave_weights(id, trainer.model)


class Average:
    """An object of the script's own."""

    def __init__(self):
        self.value = torch.zeros(())

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def _wait_for_other_shards(accelerator, saves):
    query = "select count(*) from events where type = 'checkpointed' and rank > 0"
    shards = saves * (accelerator.num_processes - 1)
    wait_until(lambda: runstore.open().sql(query).item() >= shards)


def loop(id="r", at=None, by_name=True, stateful=False, rank_0_last=False, **init):
    torch.manual_seed(0)
    init |= {"id": id, "capture": False, "keep": runstore.Keep(last=2)}
    log_with = "runstore" if by_name else for_accelerate.RunstoreTracker(project="toy", **init)
    accelerator = accelerate.Accelerator(cpu=True, log_with=log_with, gradient_accumulation_steps=2)
    accelerator.dataloader_config.use_stateful_dataloader = stateful
    accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=3)  # as on a GPU with fp16
    accelerator.init_trackers("toy", {"lr": 0.01}, {"runstore": init})
    model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = torch.utils.data.DataLoader(_rows().float(), batch_size=3, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    torch.manual_seed(accelerator.process_index)
    accelerator.register_for_checkpointing(batches := runstore.cycle(loader), average := Average())
    for_accelerate.store_checkpoints(accelerator)
    for step in range(accelerator.load_state() + 1, 13):
        if step - 1 == at:
            die_together()
        for _ in range(2):
            batch = next(batches)
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(batch).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        average.value = 0.9 * average.value + 0.1 * loss.detach()
        accelerator.log({"loss": loss, "average": average.value}, step)
        accelerator.log({"scale": accelerator.scaler.get_scale()}, step)
        if step % 2 == 0:
            if rank_0_last and accelerator.is_main_process:
                _wait_for_other_shards(accelerator, step // 2)
            accelerator.save_state(step=step)
    _leave_weights(id, accelerator.unwrap_model(model))
    accelerator.wait_for_everyone()
    accelerator.end_training()
