"""Unmodified library code is correct, split, and not compiled again after an edit and a restart."""

import pytest
from helpers import QUICK_COMPILES

pytestmark = pytest.mark.slow

WITHOUT_WARP = 'sys.modules["warp"] = None'  # MJX imports it if it can, which takes seconds.
RUN_OPTIONS = {"before": WITHOUT_WARP, "seconds": 500, **QUICK_COMPILES}


def check_edit(project, code):
    """Run `code` twice. It sees `edit`, and defines `run(wrap)`. The second run is compared."""
    first = project.run("edit = 0", code, "run(cached_subfunction)", **RUN_OPTIONS)
    compare = "assert_same(run(cached_subfunction), run(lambda fun: fun), 2e-3)"
    second = project.run("edit = 1", code, compare, **RUN_OPTIONS)
    assert first.compiles and second.hits
    assert (first.fallbacks, second.fallbacks, second.compiles) == (0, 0, 0)
    return first


def make_workload_script(call):
    return f"""
        import workloads
        def run(wrap):
            outer, args = workloads.{call}
            return outer(*args)
    """


def test_batched_mjx_agrees_with_c_mujoco(project):
    code = """
        import mujoco, workloads
        from mujoco import mjx
        reference, model, data = workloads.load_humanoid(iterations=30)  # Both converge.
        controls = np.linspace(-0.5, 0.5, 2 * reference.nu).reshape(2, -1)
        step = jax.vmap(cached_subfunction(mjx.step), in_axes=(None, 0))

        @jax.jit
        def rollout(model, controls):
            batch = jax.vmap(lambda ctrl: data.replace(ctrl=ctrl))(controls)
            last = jax.lax.scan(lambda d, _: (step(model, d), None), batch, length=steps)[0]
            return getattr(last, field)

        for actual, ctrl in zip(rollout(model, controls), controls):
            expected = mujoco.MjData(reference)
            expected.ctrl = ctrl
            mujoco.mj_step(reference, expected, steps)
            np.testing.assert_allclose(actual, getattr(expected, field), atol=2e-3, rtol=2e-3)
    """
    assert project.run("steps, field = 10, 'qpos'", code, **RUN_OPTIONS).compiles == 1
    edited = project.run("steps, field = 5, 'qvel'", code, **RUN_OPTIONS)
    assert (edited.compiles, edited.hits, edited.fallbacks) == (0, 1, 0)


def test_a_gradient_through_mjx_steps_agrees_with_differences_in_c_mujoco(project):
    # A ball on a rail, since the humanoid's gradient takes minutes to compile. It starts beyond
    # its joint's limit, so the gradient goes through the constraint solver.
    code = """
        import mujoco
        from mujoco import mjx
        rail = mujoco.MjModel.from_xml_string('''
            <mujoco><option iterations="1" ls_iterations="1"/>
              <worldbody><body>
                <joint name="a" type="slide" range="0.001 1"/><geom size=".1"/>
              </body></worldbody>
              <actuator><motor joint="a"/></actuator></mujoco>''')
        model, data = mjx.put_model(rail), mjx.make_data(rail)
        step = cached_subfunction(mjx.step, trace="cached")

        def reward(controls):
            body = lambda d, ctrl: (step(model, d.replace(ctrl=ctrl)), None)
            return weight * jax.lax.scan(body, data, controls)[0].qvel[0]

        def reward_in_c(controls):
            expected = mujoco.MjData(rail)
            for expected.ctrl in controls:
                mujoco.mj_step(rail, expected)
            return weight * expected.qvel[0]

        slopes = [(reward_in_c(1 + x) - reward_in_c(1 - x)) / 2e-3 for x in np.eye(5) * 1e-3]
        assert 0 < 2 * slopes[0] < slopes[-1]  # The limit damps what the early controls did.
        gradient = jax.jit(jax.grad(reward))(np.ones((5, 1), np.float32))
        np.testing.assert_allclose(gradient.ravel(), slopes, rtol=2e-3)
    """
    first, second = (project.run(f"weight = {x}", code, **RUN_OPTIONS) for x in (100, 101))
    assert first.compiles and second.hits == first.compiles
    assert (first.fallbacks, second.fallbacks, second.compiles, second.traces) == (0, 0, 0, 0)


def test_an_environment_that_holds_a_mujoco_model_skips_its_trace(project):
    """As in Playground: `put_model` leads to trimesh and networkx, which keep seeded generators."""

    def run(gravity):
        code = f"""
            import mujoco
            from mujoco import mjx
            class Env:
                def __init__(self):
                    self.reference = mujoco.MjModel.from_xml_string("<mujoco/>")
                    self.model = mjx.put_model(self.reference)
                def step(self, x):
                    return x + self.reference.opt.gravity[2]
            env = Env()
            env.reference.opt.gravity[2] = {gravity}
            step = cached_subfunction(env.step, trace="cached")
            result = jax.pmap(jax.vmap(step), "i")(np.ones((1, 1), np.float32)).item()
        """
        report = project.run(code, before=WITHOUT_WARP)
        return report.result, report.traces

    assert [run(1), run(1), run(2)] == [(2, 1), (2, 0), (3, 1)]


def test_diffrax_gradient_compiles_nothing_after_an_edit(project):
    check_edit(project, make_workload_script("diffrax_gradient(wrap, edit, steps=2)"))


def test_the_blocks_of_a_transformer_share_their_programs(project):
    code = """
        import equinox as eqx, workloads
        def run(wrap):
            blocks = [wrap(workloads.Block(8, jax.random.key(i))) for i in range(3)]
            def loss(blocks, x):
                for block in blocks:
                    x = block(x)
                return jnp.square(x - edit).mean()
            gradient = eqx.filter_jit(eqx.filter_grad(loss))
            return jax.tree.leaves(gradient(blocks, jnp.eye(4, 8)))
    """
    first = check_edit(project, code)
    assert first.traces == 1 and first.compiles <= 4


def test_nnx_module_compiles_nothing_after_an_edit(project):
    code = """
        from flax import nnx
        def run(wrap):
            class Net(nnx.Module):
                def __init__(self, rngs):
                    self.linear = nnx.Linear(3, 4, rngs=rngs)
                    self.norm = nnx.LayerNorm(4, rngs=rngs)
                @wrap
                def __call__(self, x):
                    return self.norm(jnp.tanh(self.linear(x)))
            loss = lambda net: jnp.square(net(jnp.eye(3)) - edit)[:, 0].sum()
            return jax.tree.leaves(nnx.jit(nnx.value_and_grad(loss))(Net(nnx.Rngs(0))))
    """
    check_edit(project, code)
