"""What was pickled with a release loads and works. Each fixture is named for its commit."""

import pickle
from pathlib import Path

import numpy as np
from helpers import finish

from cachekit._options import Options


def test_subfunctions_and_results_load_before_anything_is_imported(project):
    script = f"""
        import pickle
        with open({str(Path(__file__).with_name("776a3bd.pickle"))!r}, "rb") as file:
            old = pickle.load(file)
        import cachekit, numpy as np
        with cachekit.record() as log:
            assert old["static"](np.float32(3), 2) == 9
            assert old["module"](np.float32(3)) == 3
            assert old["decorator"](abs)(-2.0) == 2
        assert (log.compiles, log.fallbacks) == (2, 0), log
        assert repr(old["static"]) == "<cached subfunction power>"
        assert old["cache"].info()["settings"]["max_size"]["value"] == 12345
        assert old["log"].compiles == 1 and "first compile" in str(old["explanation"])
        assert all(getattr(cachekit, x.__name__) is x for x in old["functions"])
    """
    done = finish(project.start_python(project.write("load.py", script)))
    assert done.returncode == 0, done.stderr


def test_subfunctions_that_named_the_decorators_package(project):
    file = Path(__file__).with_name("33919bb.pickle")
    assert b"cachekit._decorator.by_name" in file.read_bytes()
    script = f"""
        import pickle
        with open({str(file)!r}, "rb") as file:
            old = pickle.load(file)
        import cachekit, jax, numpy as np
        with cachekit.record() as log:
            assert old["static"](np.float32(3), 2) == 9
            assert old["module"](np.float32(3)) == 3
            assert jax.jit(lambda x: old["by name"](x))(2.0) == -2
        assert (log.compiles, log.fallbacks) == (2, 0), log
        options = old["static"]._options
        assert (options.name, options.trace, options.tile) == ("power", "cached", 4)
        assert old["own cache"]._options.cache["max_size"] == 12345
        assert old["log"].compiles == 1 and "a:f" in repr(old["suggestions"])
        assert all(getattr(cachekit, name) is x for name, x in old["functions"].items())
    """
    done = finish(project.start_python(project.write("load.py", script)))
    assert done.returncode == 0, done.stderr


def test_objects_pickled_before_the_packages_were_renamed(project):
    script = f"""
        import pickle
        with open({str(Path(__file__).with_name("7de09e1.pickle"))!r}, "rb") as file:
            old = pickle.load(file)
        import cachekit, numpy as np
        with cachekit.record() as log:
            assert old["static"](np.float32(3), 2) == 9
            assert old["module"](np.float32(3)) == 3
        assert (log.traces, log.fallbacks) == (2, 0), log
        assert repr(old["own_cache"]) == "<cached subfunction neg>"
        assert old["log"].compiles == old["jobs"][0].log.compiles == 1
        assert "f32[] -> f32[2]" in str(old["explanation"])
        assert old["cache"].info()["settings"]["directory"]["value"] == "/data/app/cache"
        assert (old["items"][0].name, old["stats"].misses) == ("sin", 1)
        assert old["imported"].imported == 1 and "checksum" in old["problems"][0].reason
        assert old["comparison"].inline_first.total > 0 and "inline" in str(old["comparison"])
        assert "Nothing is worth splitting" in str(old["suggestions"])
        assert all(getattr(cachekit, name) is x for name, x in old["functions"].items())
    """
    done = finish(project.start_python(project.write("load.py", script)))
    assert done.returncode == 0, done.stderr


def test_objects_pickled_before_the_option_classes_were_merged():
    old = pickle.loads(Path(__file__).with_name("f80d016.pickle").read_bytes())
    assert old["subfunction"](np.float32(3), 2) == 9
    options = old["subfunction"]._options
    assert (options.name, options.tile, options.constants) == ("power", 4, "dynamic")
    assert options.store["max_size"] == 12345
    assert old["options"] == Options(name="power", boundary="auto", trace="cached", tile=4)
