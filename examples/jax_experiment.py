"""An experiment with JAX and absl flags, and no torch: python jax_experiment.py --lr=0.2"""

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import runstore

flags.DEFINE_float("lr", 0.1, "The learning rate.")
flags.DEFINE_integer("steps", 30, "The number of updates.")


def loss_of(params, x):
    return jnp.mean((x @ params["w"] + params["b"] - x.sum(1)) ** 2)


def main(_):
    with runstore.init("linear", "fit", flags.FLAGS, id="jax", timestamp=True, echo=True) as run:
        state = {"params": {"w": jnp.zeros(4), "b": jnp.zeros(1)}, "key": jax.random.key(0)}
        run.register(state=state)
        for step in range(run.restore() + 1, run.config.steps + 1):
            state["key"], key = jax.random.split(state["key"])
            batch, lr = jax.random.normal(key, (32, 4)), run.config.lr
            loss, grads = jax.value_and_grad(loss_of)(state["params"], batch)
            state["params"] = jax.tree.map(lambda p, g, lr=lr: p - lr * g, state["params"], grads)
            run.log({"loss": loss}, step)
            if step == 20:
                run.config.lr = lr / 2  # a resume keeps this
            if step % 10 == 0:
                run.checkpoint(step)

        run.log({"params": runstore.Arrays(state["params"])}, run.step)
        run.log_memory("after training")
        np.savetxt(run.path("tables/losses.txt"), run.history("loss"))
        run.export_config(run.path("config.yaml"))


app.run(main)
