"""The methods of calling an inner function. Each takes the function and returns its replacement."""

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import workloads
from jax.extend.core import jaxpr_as_fun

import cachekit
from cachekit._jax import remove_dead_code

Function = Callable[..., Any]


def _jit_flat_function(fun: Function, args: Any) -> tuple[Function, Any, list[Any]]:
    """Return a jit over flat arrays (the fastest to call), its result shapes and its arguments."""
    leaves, tree = jax.tree.flatten(args)
    jitted = jax.jit(lambda *leaves: fun(*tree.unflatten(leaves)))
    return jitted, jax.eval_shape(jitted, *leaves), leaves


def _memoize_by_signature(build_replacement: Callable[[Any], Function]) -> Function:
    """Build a replacement once for each structure and set of types."""
    replacements: dict[Any, Function] = {}

    def call(*args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        signature = tree, *map(jax.typeof, leaves)
        if signature not in replacements:
            replacements[signature] = build_replacement(args)
        return replacements[signature](*leaves)

    return call


def _pack(leaves: list[Any]) -> list[Any]:
    """Join the small arrays of each dtype, since a callback has a high cost per array."""
    groups = _group_leaves(leaves)
    return [
        jnp.concatenate([leaves[i].ravel() for i in group]) if group[1:] else leaves[group[0]]
        for group in groups
    ]


def _unpack(packed: Any, like: list[Any]) -> list[Any]:
    leaves = list(like)
    for group, array in zip(_group_leaves(like), packed, strict=True):
        ends = np.cumsum([like[i].size for i in group])[:-1]
        for i, part in zip(group, jnp.split(array.ravel(), ends), strict=True):
            leaves[i] = part.reshape(like[i].shape)
    return leaves


def _group_leaves(leaves: list[Any]) -> list[list[int]]:
    groups: dict[Any, list[int]] = {}
    for i, leaf in enumerate(leaves):
        groups.setdefault(leaf.dtype.name if leaf.size < 50_000 else i, []).append(i)
    return list(groups.values())


def _wrap_in_callback(fun: Function) -> Function:
    """One callback for each call. Under `vmap` it is one callback of the batched function."""

    def build_replacement(args: Any) -> Function:
        jitted, shapes, leaves = _jit_flat_function(fun, args)
        types = list(map(jax.typeof, leaves))
        result_types, tree = jax.tree.flatten(shapes)
        on_host = jax.jit(lambda *packed: _pack(jax.tree.leaves(jitted(*_unpack(packed, types)))))

        @jax.custom_batching.custom_vmap
        def call(*leaves: Any) -> Any:
            packed = _pack(list(leaves))
            results = jax.pure_callback(on_host, jax.eval_shape(on_host, *packed), *packed)
            return tree.unflatten(_unpack(results, result_types))

        @functools.cache
        def get_batched(axes: tuple[int | None, ...]) -> Function:
            return _wrap_in_callback(jax.vmap(jitted, axes))

        @call.def_vmap
        def _(size: int, is_batched: list[bool], *leaves: Any) -> Any:
            results = get_batched(tuple(0 if x else None for x in is_batched))(*leaves)
            return results, jax.tree.map(lambda _: True, results)

        return call

    return _memoize_by_signature(build_replacement)


def wrap_in_pure_callback(fun: Function) -> Function:
    """Its derivative is a second callback, which repeats the forward pass."""
    forward = _wrap_in_callback(fun)

    @_wrap_in_callback
    def backward(args: Any, cotangents: Any) -> Any:
        results, pull_back = jax.vjp(fun, *args)
        exact = jax.tree.map(_make_cotangent, results, cotangents)
        return jax.tree.map(_replace_float0, pull_back(exact), args)

    @jax.custom_vjp
    def call(*args: Any) -> Any:
        return forward(*args)

    def pull_back(args: Any, cotangents: Any) -> Any:
        cotangents = jax.tree.map(_replace_float0, cotangents, cotangents)
        return jax.tree.map(_make_cotangent, args, backward(args, cotangents))

    call.defvjp(lambda *args: (forward(*args), args), pull_back)
    return call


def _replace_float0(x: Any, like: Any) -> Any:
    return jnp.zeros(like.shape, bool) if x.dtype == jax.float0 else x


def _make_cotangent(primal: Any, x: Any) -> Any:
    is_inexact = jnp.issubdtype(primal.dtype, jnp.inexact)
    return x if is_inexact else jax.custom_derivatives.zero_from_primal(primal)


def export(fun: Function) -> Function:
    """An exported function cannot be batched, so under `vmap` the batched one is exported."""

    def build_replacement(args: Any) -> Function:
        jitted, _, leaves = _jit_flat_function(fun, args)
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves]
        return jax.export.export(jitted)(*shapes).call

    replacement = _memoize_by_signature(build_replacement)
    replacement.vmap = lambda in_axes: export(jax.vmap(fun, in_axes))  # type: ignore[attr-defined]
    return replacement


def call_jax(fun: Function) -> Function:
    """JAX's own link, on a GPU. It stores nothing, and has no derivative."""
    is_public = jax.__version_info__ >= (0, 12, 2)
    executor = importlib.import_module("jax.executor" if is_public else "jax.experimental.thunky")

    def build_replacement(args: Any) -> Function:
        jitted, shapes, leaves = _jit_flat_function(fun, args)
        types, tree = jax.tree.flatten(shapes)
        # It matches buffers by position, and the compiled function has none for an unread operand.
        pruned, is_read = remove_dead_code(jitted.trace(*leaves).jaxpr, [True] * len(types))
        count = sum(is_read)

        def write_results(*refs: Any) -> None:
            results = jaxpr_as_fun(pruned)(*(ref[...] for ref in refs[:count]))
            for ref, result in zip(refs[count:], results, strict=True):
                ref[...] = result

        def call(*leaves: Any) -> Any:
            refs = [jax.new_ref(jnp.empty_like(x)) for x in types]
            linked = executor.jit(lambda *refs: executor.call_jax(write_results, *refs))
            linked(*itertools.compress(leaves, is_read), *refs)
            return tree.unflatten(ref[...] for ref in refs)

        return call

    replacement = _memoize_by_signature(build_replacement)
    replacement.vmap = lambda in_axes: call_jax(jax.vmap(fun, in_axes))  # type: ignore[attr-defined]
    return replacement


def _split_with_dynamic_constants(fun: Function) -> Function:
    cachekit.enable(constants="dynamic")  # Each peer has its own process.
    return cachekit.cached_subfunction(fun)


def _shard_over_host_devices(rollout: Function, args: Any) -> workloads.Program:
    """The best that can be written by hand: each device runs a whole rollout of its humanoids."""
    mesh = jax.make_mesh((jax.device_count(),), ("envs",))
    specs = jax.P(), jax.P("envs"), jax.P()

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=specs[1:], check_vma=False)
    def sharded(*args: Any) -> Any:
        data, reward = rollout(*args)
        return data, jax.lax.psum(reward, "envs")

    return sharded, jax.device_put(args, tuple(jax.NamedSharding(mesh, x) for x in specs))


PEERS: dict[str, Callable[[Function], Function]] = {
    "inline": lambda fun: fun,
    "split": cachekit.cached_subfunction,
    "split, cached trace": lambda fun: cachekit.cached_subfunction(fun, trace="cached"),
    "split, dynamic constants": _split_with_dynamic_constants,
    "tiles, cached trace": cachekit.cached_subfunction(tile=128, trace="cached"),
    "callback boundary": cachekit.cached_subfunction(boundary="callback"),
    "nested jit": jax.jit,
    "nested jit, inline=True": lambda fun: jax.jit(fun, inline=True),
    "XLA_LATE": lambda fun: jax.jit(fun, inline=jax.Inline.XLA_LATE),
    "checkpoint": jax.checkpoint,
    "noinline": eqxi.noinline,
    "pure_callback": wrap_in_pure_callback,
    "jax.export": export,
    "call_jax": call_jax,
}


def build_program(workload: str, peer: str, **sizes: Any) -> workloads.Program:
    if peer == "shard_map":
        return _shard_over_host_devices(*build_program(workload, "inline", **sizes))
    return getattr(workloads, workload)(PEERS[peer], **sizes)
