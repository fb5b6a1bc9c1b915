"""`cachekit run` turns an unrolled loop into a `scan`, with the same results."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from automatic import ignore_known_overhead, lower_size_limits, run_partitioned
from helpers import assert_same
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from cachekit._passes import layers, repeats

EXAMPLES = int(os.environ.get("EXAMPLES", "12"))
X = jnp.linspace(0.1, 1, 64)
W = jnp.sin(jnp.arange(64.0 * 64)).reshape(64, 64) / 8


def mix(x, w=W):
    for _ in range(12):
        x = jnp.tanh(x @ w) + 0.5 * x
    return jnp.sin(x)


def run_and_compare(function, *args):
    outcome = run_partitioned(function, *args)
    assert_same(outcome.value, jax.jit(function)(*args), 1e-3)
    return outcome


def advance_with_keys(x):
    key = jax.random.key(0)
    for _ in range(8):
        key, noise_key = jax.random.split(key)
        x = (
            x
            - 0.01 * jax.grad(lambda x: mix(x).sum())(x)
            + jax.random.normal(noise_key, x.shape) / 99
        )
    return x


def advance_with_constants(x):
    for i in range(8):
        x = mix(x) * (0.1 * i) + jax.random.uniform(jax.random.fold_in(jax.random.key(0), i))
    return x


def advance_with_static_indices(x):
    angles = jnp.cos(x)
    for i in range(8):
        x = mix(x) + angles[2 * i] * angles[2 * i + 1]
    return x


def advance_with_history(x):
    previous = 2 * x
    for _ in range(8):
        x, previous = mix(x) - 0.1 * previous, x
    return x, previous


def advance_with_outputs(x):
    sums = []
    for _ in range(8):
        x = mix(x)
        sums.append(x.sum())
    return x, sums[::2]


def advance_with_stacked_operands(x):
    for offset in jnp.unstack(x[:8]):
        x = mix(x) + offset
    return x


@pytest.mark.parametrize(
    "function",
    [
        advance_with_keys,
        advance_with_constants,
        advance_with_static_indices,
        advance_with_history,
        advance_with_outputs,
        advance_with_stacked_operands,
    ],
)
def test_unrolled_loop_becomes_one_scan(function):
    outcome = run_and_compare(function, X)
    assert outcome.scan_lengths == [8] and not outcome.callees


def test_nested_unrolled_loops_become_nested_scans():
    def simulate(x):
        for _ in range(3):
            for _ in range(7):
                x = mix(x)
            x = jnp.cumsum(x) / 64
        return x

    assert run_and_compare(simulate, X).scan_lengths == [3, 7]


def test_invariant_work_runs_once_before_the_loop():
    def simulate(x, w):
        for _ in range(8):
            x = mix(x, jnp.exp(w) / 99)
        return x

    (scan,) = (x for x in run_and_compare(simulate, X, W).eqns if x.primitive.name == "scan")
    assert "exp" not in str(scan)


def test_convolution_in_a_loop_has_the_canonical_layout():
    def simulate(x, kernel):
        for _ in range(100):
            x = jnp.tanh(jax.lax.conv(x, kernel, (1, 1), "SAME")) * 0.5 + x
        return x

    outcome = run_and_compare(simulate, jnp.ones((1, 8, 8, 8)), jnp.full((8, 8, 3, 3), 0.01))
    layouts = {
        x.params["dimension_numbers"].lhs_spec for x in outcome.eqns if "rhs_dilation" in x.params
    }
    assert outcome.scan_lengths and layouts == {(0, 3, 1, 2)}


def integrate_verlet(x):
    """The last force of each step is the first of the next, which XLA computes once."""
    velocity = jnp.cos(x)
    for _ in range(8):
        velocity = velocity + 0.1 * mix(x)
        x = x + 0.1 * velocity
        velocity = velocity + 0.1 * mix(x)
    return x, velocity


def sum_independent_terms(x):
    total = jnp.zeros(64)
    for i in range(8):
        total = total + mix(x + (i + 1.0))
    return total


def stack_large_weights(x):
    for weight in [W * i for i in range(1, 101)]:
        x = jnp.tanh(x @ weight) + x
    return x


def print_in_each_iteration(x):
    for _ in range(8):
        x = mix(x)
        jax.debug.callback(lambda _: None, x)
    return x


@pytest.mark.parametrize(
    "function",
    [integrate_verlet, sum_independent_terms, stack_large_weights, print_in_each_iteration],
)
def test_loop_stays_unrolled_if_a_scan_could_be_slower_or_differ(function):
    assert run_and_compare(function, X).scan_lengths == []


def test_unused_callback_does_not_run():
    values = []

    def record_value(x):
        values.append(x)
        return x

    def simulate(x):
        results = []
        for _ in range(8):
            x = mix(x)
            results.append(jax.pure_callback(record_value, x, x))
        return x, results[3]

    run_partitioned(simulate, X)
    assert len(values) == 1


def multiply_by_invariant_mask(x, flags):
    mask = flags.astype(x.dtype)
    for _ in range(4):
        x = jnp.sin(x) + jnp.log(x - 9 * ~flags + 5) * mask
    return x


def multiply_by_carried_mask(x, flags):
    mask = flags.astype(x.dtype)
    for _ in range(4):
        x = jnp.sin(x) + jnp.log(x - 9 * ~flags + 5) * mask
        mask = (flags & (x < 99)).astype(x.dtype)
    return x


def raise_to_varying_powers(x, flags):
    for exponent in (1.5, 0.5, 2.5, 0.5):
        x = jnp.tanh(jnp.where(flags | (exponent != 0.5), abs(x), -jnp.inf) ** exponent)
    return x


def underflow_constants(x, flags):
    scale = jnp.float32(1)
    for _ in range(4):
        scale = scale * 1e-10
        x = jnp.sin(x) + jnp.log(scale)
    return x


@pytest.mark.parametrize(
    "function",
    [
        multiply_by_invariant_mask,
        multiply_by_carried_mask,
        raise_to_varying_powers,
        underflow_constants,
    ],
)
def test_finite_result_stays_finite(monkeypatch, function):
    lower_size_limits(monkeypatch)
    ignore_known_overhead(monkeypatch)
    outcome = run_and_compare(function, X, jnp.arange(64) % 2 == 0)
    assert function is not multiply_by_invariant_mask or outcome.scan_lengths == [4]


def test_sharded_loop_is_rerolled(project):
    script = """
    import jax, jax.numpy as jnp, numpy as np
    from cachekit._passes import partitioning
    def print_loop(jaxpr, context, partition_jaxpr=partitioning.partition_jaxpr):
        result = partition_jaxpr(jaxpr, context)
        print("length=8" in str(result.jaxpr))
        return result
    partitioning.partition_jaxpr = print_loop
    def simulate(x, w):
        sums = []
        for i in range(8):
            for _ in range(12):
                x = jnp.tanh(x @ w) + 0.5 * x
            x = x * (0.1 * i + 0.3)
            sums.append(x.sum(1))
        return sum(sums)
    for axis_type in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((2,), ("i",), (axis_type,))):
            x = jax.device_put(np.ones((16, 64), "f"), jax.P("i"))
            w = np.eye(64, dtype="f") / 3
            print(np.allclose(jax.jit(simulate)(x, w), simulate(x, w), rtol=1e-4))
    """
    project.write("job.py", script)
    assert project.run_cli("run", "job.py", JAX_NUM_CPU_DEVICES=2).stdout.split() == ["True"] * 4


def test_search_is_linear_in_the_number_of_iterations():
    class CountingList(list):
        read_count = 0

        def __getitem__(self, index):
            self.read_count += 1
            return super().__getitem__(index)

    def count_reads(iteration_count):
        signatures = CountingList([0, *[1, 2] * 25, 3] * iteration_count)
        assert repeats.Run(0, len(signatures), 52) in repeats._find_runs(signatures)
        return signatures.read_count

    assert count_reads(400) < 11 * count_reads(40)


# Each takes two vectors, a boolean vector and the iteration's index, and keeps finite values small.
OPERATIONS = {
    "add": lambda a, b, flags, i: (a + b) / 2,
    "multiply": lambda a, b, flags, i: jnp.sin(a * b),
    "product": lambda a, b, flags, i: a * b / 2,
    "first": lambda a, b, flags, i: a,
    "scale": lambda a, b, flags, i: a * (i / 4),
    "index": lambda a, b, flags, i: jnp.cos(a) * b[i % 4],
    "update": lambda a, b, flags, i: a.at[i % 4].set(b[0]),
    "mask": lambda a, b, flags, i: flags.astype(a.dtype),
    "compare": lambda a, b, flags, i: jnp.isfinite(a).astype(a.dtype),
    "masked": lambda a, b, flags, i: a * flags,
    "select": lambda a, b, flags, i: jnp.where(flags, a, b),
    "power": lambda a, b, flags, i: jnp.tanh(jnp.abs(a) ** (0.5 * (1 + i % 2))),
    "sample": lambda a, b, flags, i: a * jax.random.uniform(jax.random.key(i), (4,)),
    "scan": lambda a, b, flags, i: jax.lax.scan(lambda c, x: (jnp.sin(c + x), c), b[0], a)[1],
    "jit": lambda a, b, flags, i: jax.jit(lambda a, b: jnp.cumsum(a) * jnp.sin(b) / 4)(a, b),
    "grad": lambda a, b, flags, i: jax.grad(lambda a: jnp.tanh(a * b).sum())(a),
}
steps = st.lists(
    st.tuples(st.sampled_from(sorted(OPERATIONS)), st.integers(0, 9), st.integers(0, 9)),
    min_size=2,
    max_size=5,
)
vectors = st.lists(
    st.sampled_from([0.1, -0.7, 0.4, 0.9, 0.3, 0.0, np.nan, np.inf, -np.inf]),
    min_size=4,
    max_size=4,
)


@pytest.mark.timeout(60 * EXAMPLES)
@pytest.mark.parametrize("mechanism", ["scan", "boundary"])
@seed(44)
@settings(max_examples=EXAMPLES, deadline=None, database=None, suppress_health_check=HealthCheck)
@given(steps, st.lists(st.integers(0, 30), max_size=2), vectors, vectors, st.booleans())
def test_random_loops_match_jax(monkeypatch, mechanism, steps, outputs, a, b, has_gradient):
    def simulate(a, b, flags):
        invariants = [b, flags.astype(a.dtype)]
        values = [jnp.sin(a), a]
        for i in range(4):
            for name, first, second in steps:
                operands = [*values[:-5:-1], *invariants]
                a, b = (operands[index % len(operands)] for index in (first, second))
                values.append(OPERATIONS[name](a, b, flags, i))
        return values[-1].sum(), [values[index % len(values)] for index in outputs]

    lower_size_limits(monkeypatch)
    ignore_known_overhead(monkeypatch)
    if mechanism == "boundary":
        monkeypatch.setattr("cachekit._passes.rerolling._is_profitable", lambda *_: False)
    else:
        monkeypatch.setattr(layers, "_is_profitable", lambda _: False)
    function = jax.value_and_grad(simulate, (0, 1), has_aux=True) if has_gradient else simulate
    run_and_compare(function, jnp.array(a), jnp.array(b), jnp.array([True, False, True, False]))
    jax.clear_caches()


def test_loop_of_locally_enabled_float64_stays_unrolled():
    def simulate(x):
        with jax.enable_x64():
            x = x.astype(jnp.float64)
            for i in range(8):
                x = mix(x) * (0.1 * i + 0.1)
            return x.astype(jnp.float32)

    assert run_and_compare(simulate, X).scan_lengths == []


def test_loop_inside_shard_map_is_rerolled():
    mesh = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,))

    def simulate(x):
        sums = []
        for i in range(8):
            x = mix(x) * (0.1 * i + 0.1)
            sums.append(x[:1])
        return jnp.concatenate(sums)

    sharded = jax.shard_map(simulate, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    assert run_and_compare(sharded, X).scan_lengths == [8]
