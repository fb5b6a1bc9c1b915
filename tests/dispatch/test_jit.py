"""`cachekit.jit` is `jax.jit` that skips the trace on a restart. Redecorating simulates one."""

import functools
import socket

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, by_name, read_report
from jax.experimental.layout import Format, Layout
from trace_cache.guards.changes import CHANGES
from trace_cache.guards.test_changes import TRACED_AFTER_A_RESTART
from whole import counted

import cachekit
from cachekit._cache.storage import inventory
from cachekit._dispatch import interception

X = np.arange(1, 5, dtype=np.float32).reshape(2, 2)
TABLE = np.linspace(0, 1, 1000, dtype=np.float32)
WEIGHTS = jnp.array(X)
# Counts of traces, lowerings, compilations and loads.
COLD_COUNTS = 1, 1, 1, 0
WARM_COUNTS = 0, 0, 0, 1


def run_jit(fun, *args, wrap=cachekit.jit, kwargs=None, **options):
    """Wrap and call `fun`. The `counts` of the result are as in `COLD_COUNTS`."""
    with counted(getattr(fun, "__name__", "job")) as outcome:
        outcome.value = jax.block_until_ready(wrap(fun, **options)(*args, **kwargs or {}))
    outcome.counts = outcome.log.traces, outcome.lowered, outcome.compiled, outcome.loaded
    return outcome


def solve(x):
    return {"z": jnp.linalg.inv(x), "a": (x, 1.5, None)}


def scan_with_constants(x):
    loop = jax.jit(lambda c: c * jnp.sum(TABLE))
    return jax.lax.scan(lambda c, _: (loop(c) + WEIGHTS[0], None), x * jnp.sum(TABLE), length=2)[0]


def negate_with_check(x):
    return eqx.error_if(
        jax.pure_callback(np.negative, x, x, vmap_method="expand_dims"), x.min() < 0, "negative"
    )


def insert_one(x):
    return jnp.insert(x, 0, 1.0)


@pytest.mark.parametrize("constants", ["static", "dynamic"])
@pytest.mark.parametrize("fun", [solve, scan_with_constants, negate_with_check, insert_one])
def test_restart_skips_trace_and_lowering(fun, constants):
    # The modules that lowering imports would invalidate a manifest within this process.
    jax.jit(fun).lower(X)
    for expected in COLD_COUNTS, WARM_COUNTS:
        outcome = run_jit(fun, X, constants=constants)
        assert (outcome.counts, outcome.log.compiles, outcome.log.fallbacks) == (expected, 0, 0)
        assert_same(outcome.value, jax.jit(fun)(X))


def print_twice(x):
    jax.debug.print("first {}", x[0, 0], ordered=True)
    jax.debug.print("second")
    return x


def test_effects_run_after_restart(capsys):
    for _ in range(2):
        outcome = run_jit(print_twice, X)
        jax.effects_barrier()
        assert sorted(capsys.readouterr().out.splitlines()) == ["first 1.0", "second"]
    assert outcome.counts == WARM_COUNTS


def test_static_and_donated_arguments_match_jax_jit():
    def job(x, unused, mode, *, scale=1):
        return (x + 1) * scale if mode == "add" else x - 1

    options = {"static_argnums": 2, "static_argnames": "scale", "donate_argnums": 0}
    for mode, scale, expected in (
        ("add", 2, COLD_COUNTS),
        ("add", 3, COLD_COUNTS),
        ("add", 2, WARM_COUNTS),
    ):
        x = jnp.array(X)
        outcome = run_jit(job, x, X, mode, kwargs={"scale": scale}, **options)
        assert outcome.counts == expected and x.is_deleted()
        assert_same(outcome.value, jnp.array((X + 1) * scale))
    x = jnp.array(X)
    outcome = run_jit(job, x, X, "add", kwargs={"scale": 2}, **options | {"donate_argnums": ()})
    assert outcome.compiled == 1 and not x.is_deleted()
    with pytest.raises(ValueError, match="Non-hashable static arguments"):
        run_jit(job, X, X, [], **options)
    with pytest.raises(ValueError, match="static_argnums"):
        cachekit.jit(solve, static_argnums=3)


def test_call_forms_and_aot_stages_match_jax_jit():
    class Model:
        gain = 2.0

        @cachekit.jit(static_argnums=0)
        def apply(self, x):
            """Scales."""
            return x * self.gain

    assert_same(Model().apply(X), jnp.array(X * 2))
    assert (Model.apply.__name__, Model.apply.__doc__) == ("apply", "Scales.")
    assert_same(cachekit.jit(functools.partial(jnp.add, 1))(X), jnp.array(X + 1))
    for _ in range(2):
        cachekit_jit = cachekit.jit(solve)
        jax_jit = jax.jit(solve)
        assert cachekit_jit.eval_shape(X) == jax_jit.eval_shape(X) == cachekit_jit.trace(X).out_info
        assert "lapack" in cachekit_jit.lower(X).as_text()
        assert_same(cachekit_jit.lower(X).compile()(X), jax_jit(X))
        assert_same(jax.export.export(cachekit_jit)(X).call(X), jax_jit(X))
    assert_same(cloudpickle.loads(cloudpickle.dumps(cachekit_jit))(X), jax_jit(X))


def test_user_error_propagates_unchanged():
    with pytest.raises(TypeError, match="incompatible shapes"):
        cachekit.jit(lambda x: x + TABLE)(X[0])


def test_later_calls_use_fast_path():
    for _ in range(2):
        fun = cachekit.jit(scan_with_constants, constants="dynamic")
        x = jnp.array(X)
        first = fun(x)
        with jax.no_tracing():
            assert_same(fun(x), first, tolerance=0)


@pytest.mark.parametrize(
    "transform", [jax.vmap, lambda f: jax.grad(lambda x: f(x).sum()), lambda f: lambda x: f(x) + 1]
)
def test_transformed_jit_is_a_subfunction(transform):
    for has_compiled in True, False:
        with cachekit.record() as log:
            result = jax.jit(transform(cachekit.jit(scan_with_constants)))(X)
        assert (bool(log.compiles), bool(log.traces), log.fallbacks) == (
            has_compiled,
            has_compiled,
            0,
        )
        assert_same(result, transform(jax.jit(scan_with_constants))(X))
    assert_same(transform(cachekit.jit(scan_with_constants))(X), result)


def make_scaled_sine(rate, unused_text=""):
    def job(x):
        return jnp.sin(x) * rate + len(unused_text) * 0

    return job


def test_edit_compiles_only_if_program_changes():
    run_jit(make_scaled_sine(2.0), X)
    assert run_jit(make_scaled_sine(2.0, "the same jaxpr"), X).counts == (1, 1, 0, 1)
    assert "2.0 -> 3.0" in run_jit(make_scaled_sine(3.0), X).reasons[0]
    run_jit(make_scaled_sine(2.0), X, constants="dynamic")
    for rate, expected in (4.0, (1, 1, 0, 1)), (2.0, WARM_COUNTS), (4.0, WARM_COUNTS):
        outcome = run_jit(make_scaled_sine(rate), X, constants="dynamic")
        assert outcome.counts == expected
        assert_same(outcome.value, jnp.sin(X) * rate)


def make_vmap_caller(body, **options):
    inner = cachekit.cached_subfunction(body, name="inner", **options)

    def job(x):
        return jax.vmap(inner)(x) + 1

    return job


@pytest.mark.parametrize("options", [{}, {"tile": 1, "constants": "dynamic"}])
def test_nested_subfunctions_are_loaded_on_restart(options):
    run_jit(make_vmap_caller(make_scaled_sine(2.0), **options), X)
    outcome = run_jit(make_vmap_caller(make_scaled_sine(3.0), **options), X)
    assert outcome.compiled == 0
    outcome = run_jit(make_vmap_caller(make_scaled_sine(2.0), **options), X)
    assert outcome.counts == WARM_COUNTS
    assert_same(outcome.value, jnp.sin(X) * 2 + 1)


@pytest.mark.parametrize("name", ["job", "inner"])
def test_deleted_entry_is_rebuilt(name):
    run_jit(make_vmap_caller(negate_with_check), X)
    for item in cachekit.Cache().ls(name):
        if item.kind != "trace":
            inventory.delete_entry(item)
    assert_same(run_jit(make_vmap_caller(negate_with_check), X).value, jnp.array(1 - X))
    assert run_jit(make_vmap_caller(negate_with_check), X).counts == WARM_COUNTS


def constrain_layout(x):
    sharding = jax.sharding.make_single_device_sharding(jax.devices()[0])
    return jax.lax.with_sharding_constraint(x + 1, Format(Layout((1, 0)), sharding))


def sum_elements(x):
    return x.sum()


def add_random_zero(x):
    return x + np.random.rand() * 0


@pytest.mark.filterwarnings("ignore:Some donated buffers")
@pytest.mark.parametrize(
    ("fun", "reason"),
    [(constrain_layout, "layout"), (sum_elements, "donated"), (add_random_zero, "random")],
)
def test_uncacheable_trace_warns_once_with_reason(fun, reason):
    for expected_compiles in 1, 0:
        with pytest.warns(
            cachekit.CachekitWarning, match=f"traced in every process.*{reason}"
        ) as caught_warnings:
            outcome = run_jit(fun, jnp.array(X), donate_argnums=[0] if fun is sum_elements else [])
        assert sum(warning.category is cachekit.CachekitWarning for warning in caught_warnings) == 1
        assert (outcome.log.traces, outcome.compiled) == (1, expected_compiles)
        expected = jax.jit(fun)(X)
        assert_same(outcome.value, expected)
        assert outcome.value.format == expected.format


@pytest.mark.filterwarnings("ignore::cachekit.CachekitWarning")
def test_function_that_leaks_tracer_is_still_stored():
    leaked_tracers = []

    def job(x):
        leaked_tracers.append(x * 2)
        return x + 1

    assert [run_jit(job, X).counts[2:] for _ in range(2)] == [(1, 0), (0, 1)]
    assert len(leaked_tracers) == 2


def test_verify_traces_and_compares(monkeypatch):
    run_jit(scan_with_constants, X)
    monkeypatch.setenv("CACHEKIT_VERIFY", "1")
    assert run_jit(scan_with_constants, X).counts == (1, 1, 0, 1)


def test_warmed_bundle_serves_a_restart(tmp_path, monkeypatch):
    cachekit.warm(cachekit.jit(solve), jax.ShapeDtypeStruct(X.shape, X.dtype))
    cachekit.Cache().export_bundle(tmp_path / "model.zip", "solve")
    imported_cache = cachekit.Cache(tmp_path / "image")
    imported_cache.import_bundle(tmp_path / "model.zip")
    assert (
        run_jit(solve, X, cache=cachekit.Cache(imported_cache.directory, read_only=True)).counts
        == WARM_COUNTS
    )


def test_prefetched_program_is_used_only_if_key_matches(monkeypatch):
    monkeypatch.setattr(cachekit._compiler.prefetch, "MIN_FILE_BYTES", 0)
    run_jit(make_scaled_sine(2.0), X)
    cachekit._compiler.prefetch._requested_functions.clear()
    with monkeypatch.context() as patch:
        patch.setattr(interception.CompileCall, "load_executable", None)
        assert_same(run_jit(make_scaled_sine(2.0), X).value, jnp.sin(X) * 2)
    cachekit._compiler.prefetch._requested_functions.clear()
    assert_same(run_jit(make_scaled_sine(3.0), X).value, jnp.sin(X) * 3)


def test_no_dependency_change_gives_stale_result(project):
    code = """
        from trace_cache.guards.changes import CHANGES, Case
        result = {}
        def bind_args(f, args):
            return lambda x: f(x, *args)
        for name in CHANGES:
            with Case(name) as case, cachekit.record() as call_log:
                if os.environ["CHANGE"]:
                    case.change()
                value = cachekit.jit(bind_args(case.module.f, case.module.args))(1.0)
            result[name] = value, call_log.traces
    """
    first, unchanged, changed = (
        project.run(code, warnings=None, CHANGE=change).result for change in ["", "", "1"]
    )
    for run, gain in [(first, 2), (unchanged, 2), (changed, 3)]:
        assert [name for name in CHANGES if run[name][0] != gain] == []
    assert {name for name in CHANGES if unchanged[name][1]} <= TRACED_AFTER_A_RESTART


def apply_model(model, x, activation):
    return activation(jax.vmap(model)(x)), "done"


def update_and_apply(model, x):
    model.kernel[...] += 1
    return model(x)


def make_named_splitter(jit):
    def wrap(fun, **options):
        jitted = jit(fun, **options)
        getattr(jitted, "_cached", getattr(jitted, "jitted_fn", jitted)).clear_cache()
        return by_name(jitted, trace="cached")

    return wrap


def test_jax_jit_split_by_name_skips_trace():
    for expected in COLD_COUNTS, WARM_COUNTS:
        x = jnp.array(X)
        outcome = run_jit(insert_one, X, wrap=make_named_splitter(jax.jit))
        assert (outcome.counts, outcome.log.compiles) == (expected, 0)
        assert (
            run_jit(
                make_scaled_sine(2.0), x, wrap=make_named_splitter(jax.jit), donate_argnums=0
            ).counts
            == expected
        )
        assert x.is_deleted()


def test_filter_jit_split_by_name_skips_trace():
    model = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    for activation, expected in (
        (jnp.sin, COLD_COUNTS),
        (jnp.sin, WARM_COUNTS),
        (jnp.cos, COLD_COUNTS),
    ):
        outcome = run_jit(
            apply_model, model, X, activation, wrap=make_named_splitter(eqx.filter_jit)
        )
        assert (outcome.counts, outcome.log.compiles) == (expected, 0)
        assert_same(outcome.value, apply_model(model, X, activation))


def test_nnx_jit_split_by_name_skips_trace():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    actual_model, expected_model = (nnx.Linear(2, 2, rngs=nnx.Rngs(0)) for _ in range(2))
    for expected in COLD_COUNTS, WARM_COUNTS:
        outcome = run_jit(update_and_apply, actual_model, X, wrap=make_named_splitter(nnx.jit))
        assert (outcome.counts, outcome.log.compiles) == (expected, 0)
        assert_same(outcome.value, update_and_apply(expected_model, X))
        assert_same(actual_model.kernel[...], expected_model.kernel[...])


SHARDED_SCRIPT = """
from jax.experimental.layout import Format, Layout
def check_case(step, spec, device_count=4, **options):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:device_count][::step]), ("i",))
    sharding = jax.NamedSharding(mesh, spec)
    def train(x):
        y = jax.lax.with_sharding_constraint(x * 2, sharding)
        add_rank = jax.shard_map(
            lambda y: y + jax.lax.axis_index("i"), mesh=mesh, in_specs=spec, out_specs=spec
        )
        return add_rank(y)
    if layout := options.pop("layout", None):
        options["out_shardings"] = Format(Layout(layout), sharding)
    if options.pop("sets_in_shardings", False):
        options["in_shardings"] = sharding
    def run_and_observe(jit):
        x = jnp.arange(16.0).reshape(4, 4)
        x = jax.device_put(x, sharding) if "donate_argnums" in options else x
        y = jit(train, **options)(x)
        shards = [(s.device.id, s.data.tolist()) for s in y.addressable_shards]
        return shards, y.sharding, y.format.layout.major_to_minor, y.committed, x.is_deleted()
    case = step, spec, device_count, options
    assert run_and_observe(cachekit.jit) == run_and_observe(jax.jit), case
check_case(1, jax.P("i"))
check_case(-1, jax.P("i"))
check_case(1, jax.P(None, "i"))
check_case(1, jax.P("i"), 2)
check_case(1, jax.P("i"), sets_in_shardings=True)
check_case(1, jax.P("i"), donate_argnums=0)
check_case(1, jax.P("i"), layout=(1, 0))
result = log.whole_compiles
"""


def test_shardings_layouts_and_donation_match_across_restarts(project):
    first, second = (project.run(SHARDED_SCRIPT, JAX_NUM_CPU_DEVICES=4) for _ in range(2))
    assert (first.result, second.result, second.traces) == (7, 0, 0)
    assert project.run(SHARDED_SCRIPT, JAX_NUM_CPU_DEVICES=5).traces > 0


DISTRIBUTED_SCRIPT = """
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("i",))
x = jax.make_array_from_process_local_data(
    jax.NamedSharding(mesh, jax.P("i")), np.full(2, jax.process_index() + 1, np.float32)
)
def compute_total(x):
    return (x * 0.5).sum()
with cachekit.record() as call_log:
    value = cachekit.jit(compute_total, constants="dynamic")(x)
result = float(value), call_log.traces, call_log.whole_compiles
"""


def test_two_process_job_runs_when_only_one_has_entry(project, tmp_path):
    def run_job(*cache_names):
        with socket.socket() as probe_socket:
            probe_socket.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe_socket.getsockname()[1]}"
        before = f"""
        rank = int(os.environ["RANK"])
        address = {address!r}
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
        """
        processes = [
            project.start(
                DISTRIBUTED_SCRIPT,
                before=before,
                file=f"rank{rank}.py",
                RANK=rank,
                CACHEKIT_DIR=tmp_path / cache_name,
            )
            for rank, cache_name in enumerate(cache_names)
        ]
        return [read_report(process, seconds=60).result for process in processes]

    assert run_job("a", "b") == [[3, 1, 1], [3, 1, 1]]
    assert run_job("c", "b") == [[3, 1, 1], [3, 0, 0]]
