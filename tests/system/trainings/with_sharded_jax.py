"""One process of a JAX job that checks what it restores, and saves again. Each has two devices."""

import sys
import warnings

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as Spec

import runstore

rank, size, port, axis = map(int, sys.argv[1:])
warnings.filterwarnings("error", message="runstore: ")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_cpu_collectives_implementation", None)  # so that none can be made
if size > 1:
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, size, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
mesh = Mesh(np.array(jax.devices()).reshape(size, 2), ("host", "device"))
SPECS = {
    "grid": Spec("host", "device") if axis else Spec("device", "host"),
    "rows": Spec("host"),
    "everywhere": Spec(),
}


def state_at(step):
    whole = np.arange(144, dtype=np.float32).reshape(12, 12) * step
    shardings = {name: NamedSharding(mesh, spec) for name, spec in SPECS.items()}
    return {
        name: jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)
        for name, sharding in shardings.items()
    }


with runstore.init(id="r", rank=rank, world_size=size, capture=False) as run:
    run.register(state=(state := state_at(0)))
    step = run.restore()
    for name, expected in state_at(step).items():
        assert state[name].sharding == expected.sharding
        pairs = zip(state[name].addressable_shards, expected.addressable_shards, strict=True)
        assert all(np.array_equal(got.data, wanted.data) for got, wanted in pairs)
    if size > 1:  # or a quick rank's checkpoint would come before a slow one's restore
        jax._src.distributed.global_state.client.wait_at_barrier("restored", 300_000)
    state.update(state_at(step + 1))
    run.checkpoint(step + 1, all_ranks=True)
