"""Compilation for a compile-only GPU. These tests need the extra `cuda`, and execute no kernel."""

import importlib.util
import json
import re

import pytest

from cachekit import Cache
from cachekit._compiler.thunk_module import find_unlinkable_hlo

needs_cuda = pytest.mark.skipif(
    not importlib.util.find_spec("jax_plugins"), reason="the extra `cuda` is not installed"
)

H100 = {"CACHEKIT_TARGET": "h100", "JAX_PLATFORMS": "cpu", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": 1}
SETUP = """
    from cachekit import _jax
    from cachekit._tools.warm import precompilation
    from cachekit._compiler import gpu_targets
    def compile_for_gpu(outer, *args):
        return precompilation.lower_for_target_gpu(outer, args, {}).compile()
"""


@needs_cuda
def test_variants_are_stored_and_reloaded(project):
    def run_with_scale(scale):
        code = f"""
            from cachekit._runtime import self_test_worker
            x = np.ones((16, 16), np.float32)
            result = []
            f = cached_subfunction(lambda x: jnp.sin(x @ x))
            outers = map(cached_subfunction, self_test_worker._CALLEES.values())
            for outer in [*outers, jax.vmap(f), jax.value_and_grad(lambda x: f(x).sum())]:
                text = compile_for_gpu(lambda x: outer(x * {scale}), x).as_text()
                result.append("thunky.inline_module" in text)
        """
        return project.run(SETUP, code, seconds=500, **H100)

    first = run_with_scale(2)
    second = run_with_scale(3)
    assert (first.compiles, first.fallbacks, second.compiles, second.hits) == (8, 0, 0, 8)
    assert all(second.result)
    key_components = Cache().show(Cache().ls()[0].key)["parts"]
    assert (key_components["GPU model"], key_components["autotuned"]) == (
        "NVIDIA H100 80GB HBM3",
        "no",
    )
    assert any(name.startswith("CUDA jax_cuda") for name in key_components)


@needs_cuda
def test_one_tile_program_supports_every_batch_size(project):
    code = """
        f = jax.vmap(cached_subfunction(lambda x: jnp.sin(x @ x), tile=4))
        for size in (6, 11):
            compile_for_gpu(f, np.ones((size, 8, 8), np.float32))
    """
    run = project.run(SETUP, code, **H100)
    assert (run.compiles, run.fallbacks) == (1, 0)


@needs_cuda
def test_linked_call_has_the_buffers_and_constants_of_its_module(project):
    code = """
        from cachekit._compiler import lookup
        from cachekit._compiler.thunk_module import ThunkModule
        table = np.arange(7, dtype=np.int32) ** 2
        f = cached_subfunction(lambda a, unused, b: (b.sum(0) > 0, a + table, jnp.sort(b, 0).T))
        args = np.ones(7, np.int32), np.ones(5), np.ones((3, 2), np.float32)
        text = compile_for_gpu(f, *args).as_text()
        module = lookup._recent_programs[-1].executable.result().loaded
        assert ThunkModule.deserialize(module.serialize()) == module
        assert table.tobytes() in module.constants and "s32[7]" in text
        (call,) = [line for line in text.splitlines() if "thunky.inline_module" in line]
        results, operands = call.split(" custom-call(")[0], call.split("constraints={")[1]
        operands = operands.split("}, api_version")[0]
        import re
        shape_pattern = re.compile(r"\\w+\\[[\\d,]*\\]\\{[\\d,]*\\}")
        shapes = map(shape_pattern.findall, (operands, results))
        result = [module.buffer_sizes, list(map(len, module.constants)), *shapes]
    """
    sizes, constants, operands, results = project.run(SETUP, code, **H100).result
    assert sizes[:5] == [28, 24, 2, 28, 24]
    assert operands == ["s32[7]{0}", "f32[3,2]{1,0}", *(f"u8[{n}]{{0}}" for n in constants)]
    assert results[:3] == ["pred[2]{0}", "s32[7]{0}", "f32[2,3]{1,0}"]
    assert results[3:] == [f"u8[{size}]{{0}}" for size in sizes[5:]]


@needs_cuda
def test_caller_fuses_no_slice_into_the_call(project):
    code = """
        from cachekit._runtime import self_test_worker
        xs = np.ones((3, 1024), np.float32)
        result = []
        for name in ("an update in place", "an unaligned slice"):
            outer = self_test_worker._CALLERS[name]
            text = compile_for_gpu(lambda xs: outer(cached_subfunction, xs), xs).as_text()
            for computation in text.split("\\n\\n"):
                if "thunky.inline_module" in computation:
                    result.append(computation.split()[0])
    """
    loop_body, main = project.run(SETUP, code, **H100).result
    assert loop_body.startswith("%region") and main == "ENTRY"


@needs_cuda
def test_callee_with_scanned_operand_stays_in_cuda_graphs(project):
    code = """
        @cached_subfunction
        def step(state, action):  # A CUDA graph must contain everything except the solve.
            for _ in range(4):
                state = jnp.sin(state[::-1] + action) * jnp.cos(state).sum()
            state = jax.lax.linalg.triangular_solve(state, action)
            return state, state.sum()
        actions = np.ones((8, 32, 32), np.float32)
        compile_for_gpu(lambda actions: jax.lax.scan(step, actions[0], actions), actions)
    """
    project.run(SETUP, code, XLA_FLAGS="--xla_dump_to=dump", **H100)
    (thunks,) = project.path.glob("dump/*jit_call*after_thunk_passes.txt")
    enclosing_thunks = {}
    in_graph = []
    for indent, thunk_type, details in re.findall(r"(?m)^( *)\d+: (\w+)(.*)", thunks.read_text()):
        enclosing_thunks = {
            depth: name for depth, name in enclosing_thunks.items() if depth < len(indent)
        }
        if "Kernel" in thunk_type and "profile_annotation=step" in details:
            in_graph.append("kCommandBuffer" in enclosing_thunks.values())
        enclosing_thunks[len(indent)] = thunk_type
    # There are kernels on both sides of the solve. XLA fuses each side into very few.
    assert len(in_graph) >= 3 and all(in_graph), in_graph


@needs_cuda
@pytest.mark.parametrize(
    ("inner", "reason"),
    [
        ("lambda x: jax.pure_callback(abs, x, x)", "Python callbacks"),
        ("lambda x: cached_subfunction(jnp.sin)(x) + 1", "becomes part of the subfunction"),
        ("lambda x: jax.lax.conv(x, x[:, :, :3, :3], (1, 1), 'SAME')", "cuDNN"),
    ],
)
def test_unsupported_call_is_inlined(project, inner, reason):
    code = f"cachekit.warm(cached_subfunction({inner}), np.ones((8, 8, 16, 16), np.float32))"
    # With convolution fusion and no device, XLA emits its own kernel instead of calling cuDNN.
    flags = "--xla_gpu_experimental_enable_conv_fusion=false"
    run = project.run(code, warnings=1, XLA_FLAGS=flags, **H100)
    assert run.fallbacks == 1 and reason in run.stderr


@needs_cuda
def test_slices_in_a_loop_are_linked_as_kernels(project):
    code = """
        def f(xs):
            return jax.lax.scan(lambda c, x: (x @ c, c), xs[0], xs)
        xs = np.ones((8, 256, 256), np.float32)
        options = {"xla_disable_hlo_passes": "none"}
        compile_for_gpu(cached_subfunction(f, compiler_options=options), xs)
        result = log.fallbacks
        from cachekit._compiler import cuda
        cuda._SLICE_ANNOTATOR_PASS = "none"
        with_annotated_slices = cached_subfunction(f)
        precompilation.lower_for_target_gpu(with_annotated_slices, (xs,), {})
    """
    run = project.run(SETUP, code, warnings=1, **H100)
    assert (run.result, run.fallbacks) == (0, 1) and "counts the iterations" in run.stderr


@pytest.mark.parametrize(
    ("hlo", "reason"),
    [
        ("%a = u32[] partition-id()", "dropped"),
        ("%a = f32[2]{0} all-reduce-start(%b)", "other devices"),
        ('%a = f32[2]{0} custom-call(%b), custom_call_target="mine"', "'mine'"),
        ("HloModule m, entry_computation_layout={(f32[2,3]{1,0})->f32[2,3]{0,1}}\n", "layout"),
    ],
)
def test_unlinkable_hlo_is_detected(hlo, reason):
    assert reason in find_unlinkable_hlo(hlo)


PROGRAM = """
    import cachekit, jax, jax.numpy as jnp
    step = cachekit.cached_subfunction(jnp.sin)
    def job():
        return jax.jit(lambda x: step(x) + 1), (jnp.ones(3),)
    if __name__ == "__main__":
        assert jax.vmap(step)(jnp.zeros((2, 3))).sum() == 0
"""


@needs_cuda
def test_warm_and_bench_accept_a_target_gpu(project):
    project.write("program.py", PROGRAM)
    project.run_cli("warm", "--target", "H100", "program:job")
    assert [item.platform for item in Cache().ls()] == ["cuda"]
    project.run_cli("warm", "--target", "h100", "--check", "program:job")
    project.run_cli("warm", "--target", "a100", "--check", "program:job", status=1)
    project.run_cli("warm", "--target", "h100", "program.py")
    assert sorted(item.platform for item in Cache().ls()) == ["cpu", "cuda", "cuda"]
    assert "h200" in project.run_cli("warm", "--target", "h999", "program:job", status=2).stderr
    bench = json.loads(project.run_cli("bench", "--target", "h100", "--json", "program:job").stdout)
    assert bench["split_restart"]["hits"] == 1 and "H100" in bench["device"]


@needs_cuda
def test_untuned_entry_is_used_only_if_allowed(project):
    code = """
        from cachekit import _runtime
        cachekit.warm(cached_subfunction(jnp.sin), 1.0)
        # From here on the compile-only device is treated as a real GPU.
        from cachekit._runtime.cuda import linked_call
        linked_call._jax = type("", (), {**vars(_jax), "is_compile_only": lambda device: False})
        result = []
        for allowed in "10":
            os.environ["CACHEKIT_ALLOW_UNTUNED"] = allowed
            with cachekit.record() as inner_log:
                cachekit.warm(cached_subfunction(jnp.sin), 1.0)
            result.append([event.reason for event in inner_log.events if event.kind == "compile"])
    """
    reasons_if_allowed, (reason_if_refused,) = project.run(SETUP, code, **H100).result
    assert not reasons_if_allowed and "autotuned: no -> yes" in reason_if_refused


@needs_cuda
@pytest.mark.slow
def test_mjx_step_hits_after_caller_edit(project):
    pytest.importorskip("mujoco")
    code = "import workloads; outer, args = workloads.humanoid(cached_subfunction, edit={}, envs=8)"
    runs = [
        project.run(SETUP, code.format(edit), "compile_for_gpu(outer, *args)", seconds=550, **H100)
        for edit in (0, 1)
    ]
    assert [(run.compiles, run.hits, run.fallbacks) for run in runs] == [(1, 0, 0), (0, 1, 0)]
