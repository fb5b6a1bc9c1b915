"""The programs that are measured. The tests run them too.

Each factory has the name by which the suite selects its workload. It applies `wrap` to its inner
function, and returns `(outer, args)`. `edit` changes only the outer program, as editing a reward
would.
"""

import functools
import importlib.resources
from collections.abc import Callable
from typing import Any
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp

import cachekit

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
Program = tuple[Callable[..., Any], tuple[Any, ...]]


def load_humanoid(iterations: int | None = None) -> tuple[Any, Any, Any]:
    """Return the MuJoCo model, and the MJX model and data."""
    import mujoco
    from mujoco import mjx

    xml = importlib.resources.files(mjx) / "test_data" / "humanoid" / "humanoid.xml"
    reference = mujoco.MjModel.from_xml_path(str(xml))
    if iterations:
        reference.opt.iterations = iterations
    return reference, mjx.put_model(reference), mjx.make_data(reference)


def _make_policy(model: Any) -> tuple[jax.Array, jax.Array]:
    first, second = jax.random.split(jax.random.key(0))
    return (
        jax.random.normal(first, (model.nq + model.nv, 32)) / 10,
        jax.random.normal(second, (32, model.nu)) / 10,
    )


def _apply_policy(policy: tuple[jax.Array, jax.Array], data: Any) -> Any:
    observation = jnp.concatenate([data.qpos, data.qvel], axis=-1)
    return data.replace(ctrl=jnp.tanh(jnp.tanh(observation @ policy[0]) @ policy[1]))


def _batch_environments(data: Any, envs: int) -> Any:
    data = jax.tree.map(lambda x: jnp.broadcast_to(x, (envs, *x.shape)), data)
    return data.replace(qvel=jax.random.normal(jax.random.key(1), data.qvel.shape) / 100)


def humanoid(
    wrap: Wrap,
    edit: int = 0,
    envs: int = 1,
    steps: int = 100,
    returns: str = "state",
    vmap_inside: bool = False,
    formula: str = "square",
) -> Program:
    """An MLP policy drives the humanoid. `returns` is "state", "reward" or "trimmed".

    With "trimmed" the inner function itself returns only what the next step and the reward read.
    `formula` names the function of the effort in the reward, or is "field" to read one more field.
    """
    from mujoco import mjx

    _, model, data = load_humanoid()

    def trimmed_step(model: Any, data: Any) -> Any:
        new = mjx.step(model, data)
        return data.replace(
            qpos=new.qpos, qvel=new.qvel, time=new.time, qacc_warmstart=new.qacc_warmstart
        )

    step = trimmed_step if returns == "trimmed" else mjx.step
    step = wrap(jax.vmap(step, (None, 0)) if vmap_inside else step)
    if envs > 1 and not vmap_inside:
        step = getattr(step, "vmap", functools.partial(jax.vmap, step))((None, 0))  # See peers.py.
    if envs > 1:
        data = _batch_environments(data, envs)

    @jax.jit
    def rollout(model: Any, data: Any, policy: Any) -> Any:
        def body(data: Any, _: None) -> tuple[Any, jax.Array]:
            data = step(model, _apply_policy(policy, data))
            height = data.xpos[..., 1, 2] if formula == "field" else data.qpos[..., 2]
            effort = getattr(jnp, formula, jnp.square)(data.ctrl).sum(-1)
            return data, height - (0.1 + edit) * effort

        data, rewards = jax.lax.scan(body, data, length=steps)
        return (data, rewards.sum()) if returns == "state" else rewards.sum()

    return rollout, (model, data, _make_policy(model))


def humanoid_motion(wrap: Wrap, edit: int = 0, **sizes: int) -> Program:
    """The rollout computes the whole state, of which only positions and velocities are returned."""
    rollout, args = humanoid(wrap, edit, **sizes)

    def get_motion(*args: Any) -> Any:
        data, _ = rollout(*args)
        return data.qpos, data.qvel

    return get_motion, args


def humanoid_under_pmap(wrap: Wrap, edit: int = 0, **sizes: int) -> Program:
    """As Brax runs its environments, even on one device."""
    rollout, (model, data, policy) = humanoid(wrap, edit, **sizes)
    mapped = jax.pmap(rollout, "devices", in_axes=(None, 0, None))
    return mapped, (model, jax.tree.map(lambda x: x[None], data), policy)


def humanoid_eager(wrap: Wrap, edit: int = 0, steps: int = 100) -> Program:
    """The step called from a Python loop. Its peer has to be `jax.jit`."""
    from mujoco import mjx

    _, model, data = load_humanoid()
    step = wrap(mjx.step)

    def loop(model: Any, data: Any) -> Any:
        for _ in range(steps):
            data = step(model, data)
        return data.qpos

    return loop, (model, data)


def humanoid_gradient(wrap: Wrap, edit: int = 0, steps: int = 20, envs: int = 1) -> Program:
    """The gradient of a reward with respect to the policy, through the physics."""
    from mujoco import mjx

    _, model, data = load_humanoid(iterations=1)
    step = wrap(mjx.step)
    if envs > 1:
        step = jax.vmap(step, (None, 0))
        data = _batch_environments(data, envs)

    def reward(policy: Any, model: Any, data: Any) -> jax.Array:
        def body(data: Any, _: None) -> tuple[Any, jax.Array]:
            data = step(model, _apply_policy(policy, data))
            return data, data.qpos[..., 2] + (1 + edit) * data.qvel[..., 0]

        return jax.lax.scan(body, data, length=steps)[1].sum()

    return jax.jit(jax.grad(reward)), (_make_policy(model), model, data)


def cartpole(wrap: Wrap, edit: int = 0, envs: int = 1, steps: int = 200) -> Program:
    """A rollout of Playground's CartpoleBalance, whose call of `mjx.step` does very little work."""
    from mujoco import mjx
    from mujoco_playground import registry

    environment = registry.load("CartpoleBalance", config_overrides={"impl": "jax"})
    step = wrap(mjx.step)

    def body(state: Any, _: None) -> tuple[Any, jax.Array]:
        with mock.patch.object(mjx, "step", step):
            state = environment.step(state, jnp.tanh(state.obs[2:3]))
        return state, (1 + edit) * state.reward

    @jax.jit
    @jax.vmap
    def rollout(state: Any) -> Any:
        state, rewards = jax.lax.scan(body, state, length=steps)
        return state, rewards.sum()

    keys = jax.random.split(jax.random.key(0), envs)
    return rollout, (jax.jit(jax.vmap(environment.reset))(keys),)


def diffrax_gradient(wrap: Wrap, edit: int = 0, steps: int = 10) -> Program:
    """Optax fits the rates of a stiff reaction, differentiating through `Kvaerno5`."""
    import diffrax
    import optax

    def vector_field(t: Any, y: jax.Array, k: jax.Array) -> jax.Array:
        flows = k * jnp.stack([y[0], y[1] * y[1], y[1] * y[2]])
        return jnp.stack([flows[2] - flows[0], flows[0] - flows[1] - flows[2], flows[1]])

    @wrap
    def solve(rates: jax.Array) -> jax.Array:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(vector_field),
            diffrax.Kvaerno5(),
            t0=0.0,
            t1=10.0,
            dt0=1e-4,
            y0=jnp.array([1.0, 0.0, 0.0]),
            args=rates * jnp.array([0.04, 3e4, 1e3]),
            stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-7),
        )
        return solution.ys[0]

    optimizer = optax.adam(0.01)

    def loss(rates: jax.Array) -> jax.Array:
        return (1 + edit) * jnp.square(solve(rates) - jnp.array([0.7, 0.0, 0.3])).sum()

    @jax.jit
    def fit(rates: jax.Array) -> Any:
        def body(carry: Any, _: None) -> tuple[Any, jax.Array]:
            value, gradient = jax.value_and_grad(loss)(carry[0])
            updates, state = optimizer.update(gradient, carry[1])
            return (optax.apply_updates(carry[0], updates), state), value

        (rates, _), losses = jax.lax.scan(body, (rates, optimizer.init(rates)), length=steps)
        return rates, losses

    return fit, (jnp.ones(3),)


class Block(eqx.Module):
    norms: tuple[eqx.nn.LayerNorm, eqx.nn.LayerNorm]
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP

    def __init__(self, width: int, key: jax.Array) -> None:
        first, second = jax.random.split(key)
        self.norms = eqx.nn.LayerNorm(width), eqx.nn.LayerNorm(width)
        self.attention = eqx.nn.MultiheadAttention(4, width, key=first)
        self.mlp = eqx.nn.MLP(width, width, 4 * width, 1, jax.nn.gelu, key=second)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = jax.vmap(self.norms[0])(x)
        x = x + self.attention(y, y, y)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


def transformer(
    wrap: Wrap,
    edit: int = 0,
    width: int = 64,
    layers: int = 24,
    batch: int = 4,
    tokens: int = 64,
    formula: str = "square",
) -> Program:
    """One step of gradient descent. A width of 296 gives 100 MB of weights."""
    keys = jax.random.split(jax.random.key(0), layers)
    weights = [eqx.filter(Block(width, key), eqx.is_array) for key in keys]
    static = eqx.filter(Block(width, keys[0]), eqx.is_array, inverse=True)
    block = wrap(lambda weights, x: eqx.combine(weights, static)(x))

    def loss(weights: Any, x: jax.Array) -> jax.Array:
        for layer in weights:
            x = jax.vmap(block, in_axes=(None, 0))(layer, x)
        return getattr(jnp, formula)(x - edit).mean()

    @jax.jit
    def train(weights: Any, x: jax.Array) -> Any:
        value, gradient = jax.value_and_grad(loss)(weights, x)
        return value, jax.tree.map(lambda w, g: w - 1e-3 * g, weights, gradient)

    return train, (weights, jax.random.normal(keys[0], (batch, tokens, width)))


def synthetic(
    wrap: Wrap, edit: int = 0, depth: int = 0, operands: int = 1, floats: int = 1, steps: int = 1000
) -> Program:
    """A scan over `depth` small reductions, with a carry of `operands` arrays of `floats`.

    With the defaults the function is as empty as it can be, and the time is the cost of a call.
    """

    @wrap
    def step(arrays: list[jax.Array]) -> list[jax.Array]:
        first = arrays[0]
        for i in range(depth):
            first = jnp.sin(first[::-1] + i) * jnp.cos(first).max()
        return [x + 1 for x in [first, *arrays[1:]]]

    @jax.jit
    def loop(arrays: list[jax.Array]) -> list[jax.Array]:
        arrays = jax.lax.scan(lambda xs, _: (step(xs), None), arrays, length=steps)[0]
        return [x.sum() + edit for x in arrays]

    return loop, ([jnp.arange(floats) / floats + i for i in range(operands)],)


def humanoid_1024() -> Program:
    """For `cachekit bench --target h100 benchmarks/workloads.py:humanoid_1024`."""
    return humanoid(cachekit.cached_subfunction, envs=1024)


def humanoid_1024_vmap_inside() -> Program:
    return humanoid(cachekit.cached_subfunction, envs=1024, vmap_inside=True)
