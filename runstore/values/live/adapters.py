"""A `state_dict` for the objects of Keras 3 and Flax NNX, which keep their state in variables."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from runstore.errors import UnsupportedError


class Adapter:
    """Takes the state of an object and puts it back, as the object's own methods would."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def state_dict(self) -> Any:
        """Return the object's state, without copying its arrays."""
        raise NotImplementedError

    def load_state_dict(self, state: Any) -> None:
        """Put state that fits into the object."""
        raise NotImplementedError

    def to_compare(self, stored: Any) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """The live and the stored arrays by name, which must agree in names and shapes."""
        from runstore.values.state.tree import named_leaves

        return named_leaves(self.state_dict(), "."), named_leaves(stored, ".")

    def check_ready(self, path: str) -> None:
        """Raise if an object like this one could not take the state that it will have later."""

    def omissions(self, stored: Any) -> list[str]:
        """Name the parts that only the object has, or only the stored state."""
        return []


def adapter_of(value: object) -> Adapter | None:
    """The adapter for an object that needs one."""
    adapter: type[Adapter]
    keras, nnx = sys.modules.get("keras"), sys.modules.get("flax.nnx")
    if keras and hasattr(keras, "Layer") and isinstance(value, _keras_classes(keras)):
        adapter = _Keras
    elif nnx and hasattr(nnx, "Module") and isinstance(value, nnx.Module.__base__):
        adapter = _Nnx  # that base is Pytree, which was once named Object
    else:
        return None
    # On the torch backend a Keras layer has torch's method, which leaves out the optimizer.
    own = getattr(type(value), "state_dict", None)
    return adapter(value) if own is None or own.__module__.startswith("torch.") else None


def predates_adapter(stored: object) -> bool:
    """Whether it is the state of a Keras layer that was saved as a plain torch module."""
    return hasattr(stored, "_metadata")


class _Nnx(Adapter):
    """A module, optimizer, metric or `Rngs` of Flax NNX."""

    def state_dict(self) -> Any:
        nnx = sys.modules["flax.nnx"]
        return nnx.to_pure_dict(nnx.state(self._owner))

    def load_state_dict(self, state: Any) -> None:
        sys.modules["flax.nnx"].update(self._owner, state)


class _Keras(Adapter):
    """A Keras model with its optimizers, metrics and seed generators, or one of those alone.

    The state has a group of variables for each. Within a group they are matched by position,
    since Keras numbers its names by how many layers the process has made.
    """

    def state_dict(self) -> Any:
        return {name: _by_path(variables) for name, variables in self._groups().items()}

    def load_state_dict(self, state: Any) -> None:
        for name, variables in self._groups(state).items():
            if name in state and (self._is_needed(name) or len(variables) == len(state[name])):
                for variable, value in zip(variables, state[name].values(), strict=False):
                    variable.assign(value)

    def to_compare(self, stored: Any) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        live, saved, optimizers = dict[str, Any](), dict[str, Any](), self._optimizers()
        for name, variables in self._groups(stored).items():
            if name == "variables" or (name in stored and self._is_needed(name)):
                now, then = _by_path(variables), stored.get(name, {})
                if name in optimizers and not int(optimizers[name].iterations):
                    now = dict(list(now.items())[: len(then)])  # it may have been saved unbuilt
                live |= now
                saved |= zip([*now, *list(then)[len(now) :]], then.values(), strict=False)
        return live, saved

    def check_ready(self, path: str) -> None:
        owner, keras = self._owner, sys.modules["keras"]
        if isinstance(owner, keras.Model) and not (owner.built or owner.weights):
            raise UnsupportedError(
                f"{path} has no weights yet, so a resume could not load any: build it first"
            )
        for name, optimizer in self._optimizers().items():
            if not optimizer.built and name != "optimizer":
                where = path if optimizer is owner else f"{path}.{name}"
                raise UnsupportedError(
                    f"{where} has no state yet, so a resume could not load any: "
                    "call its build() with the variables that it trains"
                )

    def omissions(self, stored: Any) -> list[str]:
        return sorted(filter(self._is_needed, self._groups().keys() ^ stored.keys()))

    @staticmethod
    def _is_needed(group: str) -> bool:
        """Whether training depends on a group. Metrics get their variables at the first batch."""
        return not group.startswith("metrics/")

    def _optimizers(self) -> dict[str, Any]:
        """The optimizers by the names of their groups."""
        owner, kind = self._owner, sys.modules["keras"].Optimizer
        if isinstance(owner, kind):
            return {"variables": owner}
        return {name: value for name, value in vars(owner).items() if isinstance(value, kind)}

    def _groups(self, stored: Mapping[str, Any] | None = None) -> dict[str, list[Any]]:
        """The variables in groups. The model's optimizer is built if the `stored` one was."""
        owner, keras = self._owner, sys.modules["keras"]
        if isinstance(owner, keras.Variable | keras.random.SeedGenerator):
            return {"variables": [getattr(owner, "state", owner)]}
        if hasattr(owner, "jax_state_sync"):
            owner.jax_state_sync()  # within fit(), JAX keeps the values outside the variables
        groups = {"variables": owner.variables}
        for name, optimizer in self._optimizers().items():
            if stored and name == "optimizer" and not optimizer.built:
                if len(stored.get(name, ())) > len(optimizer.variables):
                    optimizer.build(owner.trainable_variables)
            groups[name] = optimizer.variables
        for index, metric in enumerate(owner.metrics if isinstance(owner, keras.Layer) else ()):
            groups[f"metrics/{index}"] = metric.variables
        return groups


def _keras_classes(keras: Any) -> tuple[type, ...]:
    return keras.Layer, keras.Optimizer, keras.Metric, keras.Variable, keras.random.SeedGenerator


def _by_path(variables: Iterable[Any]) -> dict[str, Any]:
    """The values of Keras variables under their paths, which are numbered where they repeat."""
    from runstore.values.state import tensors

    values: dict[str, Any] = {}
    for index, variable in enumerate(variables):
        name, value = variable.path, variable.value
        array = value if tensors.library_of(value) else variable.numpy()
        values[f"{name}#{index}" if name in values else name] = array
    return values
