"""The loggers that Lightning and Accelerate have for the three tools."""

import lightning
import torch
from accelerate import Accelerator
from lightning.pytorch import loggers


class Model(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        self.log("loss", float(index))
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr)


logger = [
    loggers.TensorBoardLogger("logs"),
    loggers.WandbLogger(project="wandb", log_model=True),
    loggers.CometLogger(project="comet"),
]
trainer = lightning.Trainer(logger=logger, max_steps=3, log_every_n_steps=1, accelerator="cpu")
trainer.fit(Model(0.5), torch.utils.data.DataLoader(torch.ones(3, 1)))
logger[1].experiment.finish()
logger[2].experiment.end()

accelerator = Accelerator(log_with=["tensorboard", "wandb", "comet_ml"], project_dir=".", cpu=True)
accelerator.init_trackers("accelerate", config={"lr": 0.5})
for step in range(3):
    accelerator.log({"loss": step}, step)
accelerator.end_training()
