"""`cachekit.split` decorates functions by name, and its handle restores them."""

import importlib
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same

import cachekit
from cachekit import CachekitError, CachekitWarning

CORE = """
    import equinox as eqx, jax, jax.numpy as jnp, numpy as np

    def forward(x):
        return jnp.sin(x) * 2

    def step(x, substeps=1, scale=1.0):
        for _ in range(substeps):
            x = x + (forward(x) * scale if scale else 0)
        return x

    def count_rows(x):
        return x.shape[0], x + 1

    def sum_on_host(x):
        return np.asarray(x).sum()

    def raise_key_error(x):
        raise KeyError("user_error")

    @jax.jit
    def jitted(x, t):
        return x * t

    class Base:
        gain = 3.0
        def apply(self, x): return x * self.gain
        @staticmethod
        def static(x): return x * 4
        @classmethod
        def scale_by_class_gain(cls, x): return x * cls.gain

    class Derived(Base):
        pass

    class Scale(eqx.Module):
        weight: jax.Array
        def __call__(self, x): return x * self.weight

    instance, LIMIT = Base(), 5
"""
X = np.arange(3, dtype=np.float32)


@pytest.fixture(autouse=True)
def physics(project, monkeypatch):
    project.write("physics/core.py", CORE)
    project.write("physics/__init__.py", "from physics.core import *")
    project.write("game.py", "from physics import step\ndef play(x): return step(x)")
    monkeypatch.syspath_prepend(project.path)
    yield
    for name in ("physics", "physics.core", "game"):
        sys.modules.pop(name, None)
    assert "cachekit._tools" not in repr(sys.meta_path)


def run_and_list_compiles(call, *args):
    with cachekit.record() as log:
        result = jax.jit(lambda *args: call(*args))(*args)
    assert not log.fallbacks
    return result, [event.name for event in log.events if event.kind == "compile"]


@pytest.mark.parametrize("is_imported", [False, True])
@pytest.mark.parametrize("name", ["physics:step", "physics.core:step", " physics/core.py : step "])
def test_split_applies_to_every_importer_until_undone(name, is_imported):
    if is_imported:
        importlib.import_module("game")
    with cachekit.split(name):
        assert ("physics" in sys.modules) == is_imported
        import game
        import physics

        actual, names = run_and_list_compiles(game.play, X)
        subfunction = physics.step
        assert names == ["step"] and pickle.loads(pickle.dumps(subfunction)) is subfunction
        assert type(physics.__loader__).__name__ == "SourceFileLoader"
    assert game.step is physics.step is physics.core.step is subfunction.__wrapped__
    assert run_and_list_compiles(subfunction, X[:2])[1] == []
    assert_same(actual, game.play(jnp.asarray(X)))


def test_undo_before_import_leaves_function_unsplit():
    cachekit.split("physics:step").undo()
    assert run_and_list_compiles(importlib.import_module("physics").step, X)[1] == []


@pytest.mark.parametrize("trace", ["always", "cached"])
def test_nested_targets_get_no_nested_boundary(trace):
    with cachekit.split("physics:step", "physics:forward", "physics.core:step", trace=trace):
        import physics

        assert run_and_list_compiles(physics.step, X)[1] == ["step"]
        assert run_and_list_compiles(physics.forward, X)[1] == ["forward"]
    with cachekit.record() as log:
        jax.jit(cachekit.cached_subfunction(lambda x: physics.step(x)))(X)
    assert log.compiles == 0


def test_decorated_caller_keeps_inner_boundary():
    with cachekit.split("physics:step"):
        import game

        assert sorted(run_and_list_compiles(cachekit.cached_subfunction(game.play), X)[1]) == [
            "play",
            "step",
        ]


@pytest.mark.parametrize(
    ("name", "call", "factor"),
    [
        ("Base.apply", lambda module, x: module.Derived().apply(x), 3),
        ("Derived.apply", lambda module, x: module.Derived().apply(x), 3),
        ("Base.static", lambda module, x: module.Base().static(x), 4),
        ("Base.scale_by_class_gain", lambda module, x: module.Derived.scale_by_class_gain(x), 3),
        ("instance.apply", lambda module, x: module.instance.apply(x), 3),
        ("Scale.__call__", lambda module, x: module.Scale(jnp.float32(5))(x), 5),
        ("jitted", lambda module, x: module.jitted(x, 2.0), 2),
    ],
)
def test_methods_and_jitted_functions_are_split_and_restored(name, call, factor):
    import physics

    owners = physics.Base, physics.Derived, physics.Scale, physics.instance
    before = [
        {
            attribute: value
            for attribute, value in vars(owner).items()
            if attribute != "__slotnames__"
        }
        for owner in owners
    ]
    with cachekit.split(f"physics:{name}"):
        result, names = run_and_list_compiles(lambda x: call(physics, x), X)
        assert physics.jitted.lower(X, 1.0)
    assert_same(result, jnp.asarray(X * factor))
    assert len(names) == 1
    assert all(
        old.items() <= vars(owner).items() for old, owner in zip(before, owners, strict=True)
    )
    assert "apply" not in {*vars(physics.Derived), *vars(physics.instance)}


def test_python_scalars_stay_static():
    import physics

    def run_program():
        count, x = physics.count_rows(physics.step(jnp.asarray(X), 3, scale=0.5))
        return jnp.zeros(count), x, physics.step(x, scale=0)

    expected = run_program()
    with cachekit.split("physics:step", "physics:count_rows"), cachekit.record() as log:
        assert_same(jax.jit(run_program)(), expected)
    assert log.compiles == 3


def test_untraceable_function_is_inlined_and_user_errors_propagate():
    concrete = jnp.asarray(X)
    with cachekit.split("physics:sum_on_host", "physics:raise_key_error"):
        import physics

        with pytest.warns(CachekitWarning, match="raises TracerArrayConversionError"):
            assert jax.jit(lambda: physics.sum_on_host(concrete))() == 3
        with pytest.warns(CachekitWarning), pytest.raises(KeyError, match="user_error"):
            jax.jit(physics.raise_key_error)(X)


def test_linen_module_is_inlined_without_mutation():
    from flax import linen

    model = linen.Sequential([linen.Dense(2), linen.Dense(2)])
    expected = model.init_with_output(jax.random.key(0), X)
    with cachekit.split("flax.linen:Dense.__call__"), pytest.warns(CachekitWarning, match="Linen"):
        assert_same(jax.jit(model.init_with_output)(jax.random.key(0), X), expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("physics:stpe", "physics has no 'stpe'. Did you mean physics:step?"),
        ("physics:base.apply", "Did you mean physics:Base.apply?"),
        ("physics:Base.aply", "Did you mean physics:Base.apply?"),
        (
            "physics:Scale",
            "it is a class. Name a method of it. Did you mean physics:Scale.__call__?",
        ),
        ("physics:LIMIT", "is a int, not a function"),
        ("phisics:step", "There is no module 'phisics'. Did you mean physics?"),
        ("physics.cor:step", "Did you mean physics.core?"),
        ("physics.Base:apply", "Did you mean physics:Base"),
        ("physics.core.step", "Did you mean physics.core:step?"),
        ("step", "is not module:function"),
        ("physics:step()", "is not module:function"),
    ],
)
def test_invalid_name_raises_and_patches_nothing(name, message):
    import physics

    forward = physics.forward
    with pytest.raises(CachekitError) as caught:
        cachekit.split("physics:forward", name)
    assert message in str(caught.value) and physics.forward is forward


def test_invalid_name_raises_on_later_import():
    with cachekit.split("physics:stpe"), pytest.raises(CachekitError, match="physics:step"):
        importlib.import_module("physics")


def test_split_does_not_import_jax(project):
    code = (
        "import cachekit, sys; cachekit.split('physics.core:step'); assert 'jax' not in sys.modules"
    )
    assert project.start_python("-c", code).wait(60) == 0


@pytest.mark.parametrize("arguments", [(), (jnp.sin,), (["physics:step"],)])
def test_non_string_arguments_raise_type_error(arguments):
    with pytest.raises(TypeError, match=r"mujoco\.mjx:step"):
        cachekit.split(*arguments)
