"""A subfunction can be pickled for another process wherever a plain function can."""

import pickle
import pickletools

import cloudpickle
import equinox as eqx
import jax
import pytest
from helpers import assert_same, by_name, finish

import cachekit
from cachekit import cached_subfunction


def compute_power(x, n):
    return x**n


class Scale(eqx.Module):
    weight: float

    def __call__(self, x, n):
        return x * self.weight * n

    @cached_subfunction
    def method(self, x, n):
        return self(x, n)


def call_under_jit(fun):
    return jax.jit(lambda x: fun(x, 2))(3.0)


@pytest.mark.parametrize(
    "make_subfunction",
    [
        lambda cache: cached_subfunction(
            compute_power, static_argnums=1, cache=cache, trace="cached"
        ),
        lambda cache: cached_subfunction(Scale(2.0), cache=cache),
        lambda cache: Scale(2.0).method,
        lambda cache: by_name(compute_power, cache=cache),
    ],
    ids=["function", "module", "method", "by name"],
)
def test_pickle_refers_only_to_public_names(make_subfunction, tmp_path):
    original = make_subfunction(cachekit.Cache(tmp_path / "own", max_size="1G"))
    data = cloudpickle.dumps(original)
    assert not [arg for _, arg, _ in pickletools.genops(data) if "cachekit." in str(arg)]
    expected = call_under_jit(original)
    restored = pickle.loads(data)
    with cachekit.record() as log:
        assert_same(call_under_jit(restored), expected)
    assert type(restored) is type(original) and log.compiles == log.fallbacks == 0


SCRIPT = """
    import pickle, subprocess, sys
    import cachekit, cloudpickle, jax

    {decorator}
    def step(x, depth=1):
        return x * 2 if depth == 0 else step(x, 0)

    WORKER = '''if True:
        import cachekit, jax, pickle, sys
        with cachekit.record() as log:
            assert jax.jit(pickle.load(sys.stdin.buffer))(1.0) == 2
        assert log.compiles, log
    '''
    assert pickle.loads(pickle.dumps(step)) is step
    job = cloudpickle.dumps(lambda x: step(x, 1))
    subprocess.run([sys.executable, "-c", WORKER], input=job, check=True)
"""


def test_decorated_script_function_works_after_cloudpickle(project):
    decorator = "@cachekit.cached_subfunction(static_argnums=1)"
    process = finish(
        project.start_python(project.write("job.py", SCRIPT.format(decorator=decorator)))
    )
    assert process.returncode == 0, process.stderr


def test_script_function_split_by_name_works_after_cloudpickle(project):
    project.write("job.py", SCRIPT.format(decorator=""))
    project.run_cli("run", "--split", "job:step", "job.py")
