"""A short training of Stable-Baselines3 in two environments, with each of its formats."""

from stable_baselines3 import A2C
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure

environments = make_vec_env("CartPole-v1", n_envs=2, seed=0, monitor_dir="logs")
model = A2C("MlpPolicy", environments, n_steps=20, seed=0, device="cpu")
model.set_logger(configure("logs", ["csv", "json", "log", "tensorboard"]))
model.learn(160, log_interval=1)
model.logger.close()
environments.close()
