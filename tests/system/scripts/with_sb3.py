"""Stable-Baselines3 with W&B's callback, or with `plain` without any tracker."""

import json
import sys

import torch
from stable_baselines3 import PPO

model = PPO("MlpPolicy", "CartPole-v1", n_steps=32, batch_size=16, n_epochs=2, seed=0, device="cpu")
saves = []
if "plain" in sys.argv:
    model.learn(128)
else:
    import wandb
    from wandb.integration.sb3 import WandbCallback

    class Counting(WandbCallback):
        def save_model(self):
            saves.append(self.num_timesteps)
            super().save_model()

    run = wandb.init(id="r", config={"gamma": "the script's"}, sync_tensorboard=True)
    callback = Counting(model_save_path="models", model_save_freq=50, gradient_save_freq=4)
    model.tensorboard_log = "logs"
    model.learn(128, callback=[callback, WandbCallback()])
    config = {key: run.config[key] for key in ("algo", "gamma", "n_steps", "use_sde")}
    print(json.dumps({"saves": saves, "config": config, "keys": sorted(run.config.keys())}))
    run.finish()
torch.save(model.policy.state_dict(), "weights.pt")
