"""Chooses a run's devices, and shards its arrays over them."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl.core.counters import Lockstep
from jaxrl.core.errors import InputError
from jaxrl.core.types import PyTree
from jaxrl.envs.families import AnyEnv
from jaxrl.envs.traits import traits
from jaxrl.kernels.merging.merge import merged
from jaxrl.ops.replicas import REPLICA_AXIS
from jaxrl.ops.trees import is_key
from jaxrl.training import distributed
from jaxrl.training.loop import RunState

REPLICATED = PartitionSpec()


class Layout:
    """Spreads the members over the devices, or with `data_parallel`, the one member's data.

    On the host, arrays start with the axis `[seed]`. On the devices that axis has `slots` rows, so
    that each device gets as many; those beyond the members repeat the last one.

    Attributes:
        by_member: The sharding of an array without an `[env]` axis, such as a parameter.
    """

    def __init__(self, devices: Sequence[Any], members: int, *, data_parallel: bool) -> None:
        self.devices = list(devices)
        self.members = members
        self.data_parallel = data_parallel and len(devices) > 1
        self.slots = members if self.data_parallel else members + -members % len(devices)
        self._axis = REPLICA_AXIS if self.data_parallel else "member"
        self._mesh = Mesh(np.array(devices), (self._axis,)) if len(devices) > 1 else None
        self.by_member = REPLICATED if self.data_parallel else self.along(0)

    def along(self, axis: int) -> PartitionSpec:
        """The sharding of an array that is split along `axis` in either kind of layout."""
        return PartitionSpec(*[None] * axis, self._axis)

    def state_specs(self, like: RunState) -> RunState:
        """The shardings of run states. Replicas divide the `[env]` axis of all that has one."""

        def by_env(tree: PyTree, axis: int) -> PyTree:
            def spec(node: Any) -> PartitionSpec:
                # A seed's scalar has the axis `[seed]` only.
                is_shared = isinstance(node, Lockstep) or node.ndim == 1
                return REPLICATED if is_shared else self.along(axis)

            return jax.tree.map(spec, tree, is_leaf=lambda node: isinstance(node, Lockstep))

        by_member: Any = self.by_member
        if not self.data_parallel:
            return RunState(by_member, by_member, by_member, by_member)
        return RunState(by_member, by_env(like.memory, 2), by_env(like.collector, 1), by_member)

    def jit(
        self, function: Callable[..., Any], takes: PyTree, gives: PyTree, donate: Any = ()
    ) -> Any:
        """Runs `function` on each device's part. `takes` and `gives` are `PartitionSpec`s."""
        function = merged(function)
        # With all its arguments, a program's text tells which of them it reads.
        jit = functools.partial(jax.jit, donate_argnums=donate, keep_unused=True)
        if self._mesh is None:
            return jit(function)
        # `check_vma` would refuse the loops of most simulators.
        mapped = jax.shard_map(
            function, mesh=self._mesh, in_specs=takes, out_specs=gives, check_vma=False
        )
        ins, outs = jax.tree.map(self._sharding, (takes, gives))
        return jit(mapped, in_shardings=ins, out_shardings=outs)

    def padded(self, like: PyTree) -> PyTree:
        """The shapes on the devices of `[seed, ...]` arrays."""
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct((self.slots, *leaf.shape[1:]), leaf.dtype), like
        )

    def put(self, tree: PyTree, specs: PyTree = None) -> PyTree:
        """Sends `[seed, ...]` arrays that every process has. The default is `by_member`."""
        if self._mesh is None:
            return jax.device_put(tree)

        def put(spec: PartitionSpec, leaf: Any) -> Any:
            if is_key(leaf):
                data = put(spec, jax.random.key_data(leaf))
                return jax.random.wrap_key_data(data, dtype=leaf.dtype)
            array = np.asarray(leaf)
            if self.slots > self.members:
                array = array[np.arange(self.slots).clip(max=self.members - 1)]
            return self.put_as_is(array, spec)

        specs = jax.tree.broadcast(self.by_member if specs is None else specs, tree)
        return jax.tree.map(put, specs, tree)

    def put_as_is(self, tree: PyTree, spec: PartitionSpec) -> PyTree:
        """Sends arrays that every process has, and that have no axis `[seed]` to pad."""
        if self._mesh is None:
            return tree
        sharding = self._sharding(spec)
        return jax.tree.map(
            lambda array: jax.make_array_from_callback(array.shape, sharding, array.__getitem__),
            tree,
        )

    def fetch(self, tree: PyTree) -> PyTree:
        """The inverse of `put`, for arrays sharded `by_member`. Every process gets them whole."""
        if distributed.are_several() and not self.data_parallel:
            tree = _gatherer(self._sharding(REPLICATED))(tree)
        arrays = jax.device_get(tree)
        if self.slots == self.members:
            return arrays
        return jax.tree.map(lambda array: array[: self.members], arrays)

    def put_own(self, tree: PyTree, axis: int) -> PyTree:
        """Sends this process's part of arrays that are cut along `axis`."""
        if self._mesh is None or not distributed.are_several():
            return tree
        return jax.make_array_from_process_local_data(self._sharding(self.along(axis)), tree)

    def fetch_own(self, array: jax.Array) -> np.ndarray:
        """This process's part of an array that is cut along its first axis."""
        if self._mesh is None or array.is_fully_addressable:
            return np.asarray(array)
        shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start)
        return np.concatenate([np.asarray(shard.data) for shard in shards])

    def _sharding(self, spec: PartitionSpec) -> NamedSharding:
        assert self._mesh is not None
        return NamedSharding(self._mesh, spec)


@functools.cache
def _gatherer(whole: NamedSharding) -> Callable[[PyTree], PyTree]:
    return jax.jit(lambda tree: tree, out_shardings=whole)


def usual_count(wanted: int | None) -> int:
    """The devices of a run with one seed: by default one, or all those of several machines."""
    return wanted or (jax.device_count() if distributed.are_several() else 1)


def choose_layout(wanted: int | None, members: int, env: AnyEnv, *, data_parallel: bool) -> Layout:
    """The layout of so many members on the `wanted` number of devices, or on the default."""
    check_available(wanted)
    count = usual_count(wanted)
    if not (data_parallel or distributed.are_several()):
        if wanted is None and jax.default_backend() == "cpu" and traits(env).steps_on_devices:
            # Whoever has divided the CPU did it so that members would use more than one core.
            count = jax.device_count()
        # Further devices would hold nothing but padding.
        count = -(-members // -(-members // count))
    return Layout(_first(count), members, data_parallel=data_parallel)


def still_available(stored: int | None) -> int | None:
    """The devices that a stored run had, or with a warning the default, if they are gone."""
    try:
        check_available(stored)
    except InputError:
        warnings.warn(f"the run had devices={stored}; it goes on with the default", stacklevel=2)
        return None
    return stored


def check_available(wanted: int | None) -> None:
    """Raises `InputError` unless there are so many devices, and as many for each process."""
    if wanted is None:
        return
    if wanted > jax.device_count():
        remedy = "lower it"
        if jax.default_backend() == "cpu":
            remedy += (
                f", or call jax.config.update('jax_num_cpu_devices', "
                f"{-(-wanted // jax.process_count())}) before JAX computes anything"
            )
        raise InputError(
            f"devices={wanted}, but JAX has {jax.device_count()} {jax.default_backend()} "
            f"device(s); {remedy}"
        )
    if wanted % jax.process_count():
        raise InputError(
            f"devices={wanted} is a total over the {jax.process_count()} processes; "
            "make it a multiple of that"
        )


def _first(count: int) -> list[Any]:
    """In the order of the processes, so that each holds one block of every array."""
    processes = range(jax.process_count())
    return [
        device
        for process in processes
        for device in jax.local_devices(process)[: count // len(processes)]
    ]
