"""State changes that affect a function. In each, `f(1.0)` is 2, and 3 after the last line."""

import sys
import textwrap
import types

_PRELUDE = """
import abc, array, collections, contextlib, contextvars, dataclasses, decimal, enum, fractions
import functools, io, itertools, operator, os, pathlib, random, sys, threading, types, typing
import annotationlib, copy, ctypes, inspect, logging, math.integer, numbers, weakref
import equinox as eqx, jax, jax.numpy as jnp, numpy as np
G, args, context = 2.0, (), contextlib.ExitStack()
class Box: pass
box = Box()
box.gain = 2.0
"""

# Both `EagerGuard` and `TraceGuard` detect these changes.
EAGER_CHANGES = {
    "global": "f = lambda x: x * G \nG = 3.0",
    "global in __init__": """
        class A:
            def __init__(self): self.gain = G
        f = lambda x: x * A().gain
        G = 3.0
    """,
    "global in __post_init__": """
        @dataclasses.dataclass
        class A:
            def __post_init__(self): self.gain = G
        f = lambda x: x * A().gain
        G = 3.0
    """,
    "static and class methods": """
        class A:
            one = staticmethod(lambda: G)
            two = classmethod(lambda cls: cls.one())
        f = lambda x: x * A.two()
        G = 3.0
    """,
    "special method": """
        class A:
            def __rmul__(self, x): return x * G
        a = A()
        f = lambda x: x * (1.0 * a)
        G = 3.0
    """,
    "method of an argument": """
        class A(typing.NamedTuple):
            def gain(self): return G
        f, args = lambda x, a: x * a.gain(), (A(),)
        G = 3.0
    """,
    "method of a base": """
        class A:
            def gain(self): return 2.0
        class B(A):
            def gain(self): return super().gain()
        f = lambda x, b=B(): x * b.gain()
        A.gain = lambda self: 3.0
    """,
    "property of a metaclass": """
        class Meta(type): gain = property(lambda cls: G)
        class A(metaclass=Meta): pass
        f = lambda x: x * A.gain
        G = 3.0
    """,
    "descriptor": """
        class Gain:
            def __get__(self, instance, owner): return G
        class A: gain = Gain()
        f = lambda x: x * A().gain
        G = 3.0
    """,
    "new class": """
        class A: gain = 2.0
        class B: gain = 3.0
        f = lambda x, a=(a := A()): x * a.gain
        a.__class__ = B
    """,
    "new code": "g = lambda: 2.0 \nf = lambda x: x * g() \ng.__code__ = (lambda: 3.0).__code__",
    "new default": "f = lambda x, *, gain=2.0: x * gain \nf.__kwdefaults__['gain'] = 3.0",
    "shadowed builtin": "f = lambda x: x * abs(2.0) \nabs = lambda _: 3.0",
    "custom_jvp rule": """
        g = jax.custom_jvp(lambda x: x)
        g.defjvps(lambda t, _, x: t * G)
        f = jax.grad(lambda x: g(x))
        G = 3.0
    """,
    "singledispatch": """
        g = functools.singledispatch(lambda value: 2.0)
        f = lambda x: x * g(1)
        g.register(int, lambda value: 3.0)
    """,
    "getattr": "f = lambda x: x * getattr(box, 'other', 2.0) \nbox.other = 3.0",
    "computed getattr": "f = lambda x: x * getattr(box, 'GAIN'.lower()) \nbox.gain = 3.0",
    "formatted getattr": "f = lambda x, n='n': x * getattr(box, f'gai{n}') \nbox.gain = 3.0",
    "vars": "f = lambda x: x * sum(vars(box).values()) \nbox.more = 1.0",
    "asdict": """
        a = dataclasses.make_dataclass("A", ["gain"])(2.0)
        f = lambda x: x * sum(dataclasses.asdict(a).values())
        a.gain = 3.0
    """,
    "attribute over a default": "Box.other = 2.0 \nf = lambda x: x * box.other \nbox.other = 3.0",
    "deleted attribute": "Box.gain = 3.0 \nf = lambda x: x * box.gain \ndel box.gain",
    "inherited private slot": """
        class A:
            __slots__ = "__gain"
            def set(self, gain): self.__gain = gain
            def get(self): return self.__gain
        class B(A): __slots__ = ()
        (b := B()).set(2.0)
        f = lambda x: x * b.get()
        b.set(3.0)
    """,
    "dictionary with attributes": """
        class A(dict): __getattr__ = dict.__getitem__
        a = A(gain=2.0)
        f = lambda x: x * a.gain
        a["gain"] = 3.0
    """,
    "list that grows": """
        gains = [2.0]
        def f(x):
            terms = []
            for gain in gains: terms.append(x * gain)
            return sum(terms)
        gains.append(1.0)
    """,
    "order of a dictionary": """
        d = {2.0: 0, 3.0: 0}
        f = lambda x: x * next(iter(d))
        d[2.0] = d.pop(2.0)
    """,
    "set": "s = {2.0} \nf = lambda x: x * sum(s) \ns.add(1.0)",
    "deque": "d = collections.deque([2.0, 3.0]) \nf = lambda x: x * d[0] \nd.rotate()",
    "bytearray": "b = bytearray([2]) \nf = lambda x: x * b[0] \nb[0] = 3",
    "view": "d = {0: 2.0} \nf = lambda x, v=types.MappingProxyType(d): x * v[0] \nd[0] = 3.0",
    "chain map": "d = {} \nf = lambda x, c=collections.ChainMap(d, {0: 2.}): x * c[0] \nd[0] = 3.",
    "weak reference": "f = lambda x, r=weakref.ref(box): x * r().gain \nbox.gain = 3.0",
    "type of a number": "n = 1 \nf = lambda x: x * (2 + (n is True)) \nn = True",
    "sign of a zero": "z = 0.0 \nf = lambda x: x * (2 + int(np.signbit(z))) \nz = -0.0",
    "environment": """
        os.environ["GAIN_OF_A_TEST"] = "2"
        f = lambda x: x * float(os.environ["GAIN_OF_A_TEST"])
        os.environ["GAIN_OF_A_TEST"] = "3"
    """,
    "context variable": """
        v = contextvars.ContextVar("gain", default=2.0)
        f = lambda x: x * v.get()
        v.set(3.0)
    """,
    "thread-local": "(t := threading.local()).gain = 2.0 \nf = lambda x: x * t.gain \nt.gain = 3.0",
    "attribute of an Enum member": """
        class A(enum.Enum): ONE = 1
        A.ONE.gain = 2.0
        f = lambda x: x * A.ONE.gain
        A.ONE.gain = 3.0
    """,
    **{
        f"attribute of {name}": (
            f"(a := {source}).gain = 2.0 \nf = lambda x: x * a.gain \na.gain = 3."
        )
        for name, source in {
            "an array": "np.ones(3).view(type('A', (np.ndarray,), {}))",
            "a float": "type('A', (float,), {})(1)",
            "a function": "lambda: 0",
            "a partial": "functools.partial(abs)",
            "a jitted function": "jax.jit(abs)",
            "an exception": "ValueError()",
            "a module": "types.ModuleType('dynamic')",
            "a class from type()": "type('A', (abc.ABC,), {})",
        }.items()
    },
    "view of an array": """
        a = np.full(4, 2, np.float32)
        f = lambda x, v=a[::2]: x * v[1]
        a[2] = 3
    """,
    "mask": """
        a = np.ma.masked_array([1.0, 3.0], [False, False])
        f = lambda x: x * a.mean()
        a[0] = np.ma.masked
    """,
    "static field": """
        class A(eqx.Module):
            box: Box = eqx.field(static=True)
        f, args = lambda x, a: x * a.box.gain, (A(box),)
        box.gain = 3.0
    """,
    "default generator of keys": """
        f = lambda x: x * (1 + jax.random.key_data(jax.random.key(0)).size // 2)
        context.enter_context(jax.default_prng_impl("rbg"))
    """,
    "ConfigDict": """
        import ml_collections
        c = ml_collections.ConfigDict({"a": {"gain": 2.0}})
        f = lambda x: x * c.a.gain
        c.a.gain = 3.0
    """,
    "ConfigDict as an argument": """
        import ml_collections
        f, args = lambda x, c: x * c.gain, (ml_collections.ConfigDict({"gain": 2.0}),)
        args[0].gain = 3.0
    """,
    "OmegaConf": """
        import omegaconf
        c = omegaconf.OmegaConf.create({"a": {"gain": 2.0}, "b": "${a.gain}"})
        f = lambda x: x * c.b
        c.a.gain = 3.0
    """,
    "OmegaConf as an argument": """
        import omegaconf
        f, args = lambda x, c: x * c.a.gain, (omegaconf.OmegaConf.create({"a": {"gain": 2.0}}),)
        args[0].a.gain = 3.0
    """,
    "closed-over NNX weight": """
        from flax import nnx
        net = nnx.Linear(1, 1, kernel_init=nnx.initializers.constant(2.0), rngs=nnx.Rngs(0))
        f = lambda x: net(jnp.reshape(x, 1))[0]
        net.kernel[...] += 1
    """,
    "deep": """
        chain = box
        for _ in range(20_000): chain = [chain]
        def f(x):
            link = chain
            while link is not (link := link[0] if type(link) is list else link): pass
            return x * link.gain
        box.gain = 3.0
    """,
    "wide": "a = [[0.0] for _ in range(5000)] \nf = lambda x: x * (2 + a[-1][0]) \na[-1][0] = 1.0",
    "read-only view of a large array": """
        a = np.full(50_000, 2, np.float32)
        (v := a[:]).flags.writeable = False
        f = lambda x: x * v[-1]
        a[-1] = 3
    """,
    "array of objects": "a = np.array([box]) \nf = lambda x: x * a[0].gain \nbox.gain = 3.0",
    "native array": "a = array.array('d', [2]) \nf = lambda x: x * a[0] \na[0] = 3",
    "dictionary of 2,000": """
        d = dict.fromkeys(range(2000), 2.0)
        f = lambda x: x * d[1999]
        d[1999] = 3.0
    """,
    # Native types, with and without a type handler.
    "memory view": "b = bytearray([2]) \nf = lambda x, v=memoryview(b): x * v[0] \nb[0] = 3",
    "stream": "s = io.StringIO('2') \nf = lambda x: x * float(s.getvalue()) \ns.write('3')",
    "generator": """
        def gains():
            while True: yield G
        f = lambda x, g=gains(): x * next(g)
        G = 3.0
    """,
    "ctypes number": "c = ctypes.c_double(2) \nf = lambda x: x * c.value \nc.value = 3",
    "exception arguments": "e = ValueError(box) \nf = lambda x: x * e.args[0].gain \nbox.gain = 3.",
    "weak dictionary": """
        d = weakref.WeakKeyDictionary({box: 2.0})
        f = lambda x: x * d[box]
        d[box] = 3.0
    """,
    "logger level": """
        (logger := logging.getLogger("gain of a test")).setLevel(2)
        f = lambda x: x * logger.getEffectiveLevel()
        logger.setLevel(3)
    """,
    "MjModel.opt": """
        import mujoco
        model = mujoco.MjModel.from_xml_string("<mujoco><option timestep='2'/></mujoco>")
        f = lambda x: x * model.opt.timestep
        model.opt.timestep = 3
    """,
    "method descriptor": """
        upper = str.upper
        f = lambda x: x * (2 + ("bytes" in repr(upper)))
        upper = bytes.upper
    """,
    "dtype metadata": """
        d = np.dtype("f4", metadata={"gain": 2.0})
        f = lambda x: x * d.metadata["gain"]
        d = np.dtype("f4", metadata={"gain": 3.0})
    """,
    "metadata of an array's field": """
        a = np.zeros(1, [("a", np.dtype("f4", metadata={"box": box}))])
        f = lambda x: x * a.dtype["a"].metadata["box"].gain
        box.gain = 3.0
    """,
    "dtype metadata as an argument": """
        f = lambda x, d: x * d.metadata["gain"]
        args = [np.dtype("f4", metadata={"gain": 2.0})]
        args[0] = np.dtype("f4", metadata={"gain": 3.0})
    """,
    # Metadata.
    "docstring": """
        def g(): "2"
        f = lambda x: x * int(inspect.getdoc(g))
        g.__doc__ = "3"
    """,
    "class docstring": "Box.__doc__ = '2' \nf = lambda x: x * int(box.__doc__) \nBox.__doc__ = '3'",
    "property docstring": """
        from inspect import getdoc as get_text
        Box.size = property(doc="2")
        f = lambda x: x * int(get_text(Box.size))
        Box.size.__doc__ = "3"
    """,
    "module docstring": """
        module = types.ModuleType("dynamic", "2")
        f = lambda x: x * int(inspect.getdoc(module))
        module.__doc__ = "3"
    """,
    "module name": """
        Box.__module__ = "ab"
        f = lambda x: x * len(Box.__module__)
        Box.__module__ = "abc"
    """,
    "bases": """
        class A(Box): pass
        class B(A): pass
        f = lambda x: x * (3 - issubclass(B, A))
        B.__bases__ = (Box,)
    """,
    "ABC.register": """
        class A(abc.ABC): pass
        f = lambda x: x * (2 + isinstance(box, A))
        A.register(Box)
    """,
    "registration with a standard ABC": """
        f = lambda x: x * (2 + isinstance(box, numbers.Real))
        numbers.Integral.register(Box)
    """,
    "registration of a built-in type": """
        class A(abc.ABC): pass
        class B(A): pass
        f = lambda x: x * (2 + isinstance(1j, A))
        B.register(complex)
    """,
    "class annotations": """
        class A: gain: 2.0
        f = lambda x: x * annotationlib.get_annotations(A)["gain"]
        A.__annotations__["gain"] = 3.0
    """,
    "function annotations": """
        def g(gain: box): pass
        f = lambda x: x * inspect.signature(g).parameters["gain"].annotation.gain
        box.gain = 3.0
    """,
    "annotate function": """
        class A:
            scale = 1.0
            gain: scale * G
        f = lambda x: x * A.__annotate__(annotationlib.Format.VALUE)["gain"]
        G = 3.0
    """,
    "annotations with an undefined name": """
        class A(abc.ABC):
            other: Undefined
            gain: G
        format = annotationlib.Format.FORWARDREF
        f = lambda x: x * annotationlib.get_annotations(A, format=format)["gain"]
        G = 3.0
    """,
    "annotations as strings": """
        def g(gain: ab): pass
        def h(gain: abc): pass
        format = annotationlib.Format.STRING
        f = lambda x: x * len(annotationlib.get_annotations(g, format=format)["gain"])
        g.__annotate__ = h.__annotate__
    """,
    "dataclass with an undefined annotation": """
        @dataclasses.dataclass
        class A:
            gain: Undefined | None = 2.0
        a = A()
        def f(x: Undefined): return x * a.gain * len(dataclasses.fields(a)) * bool(A.__doc__)
        a.gain = 3.0
    """,
    # Python 3.12 to 3.15.
    "type alias": """
        type A = typing.Annotated[list[A], box]
        f = lambda x: x * A.__value__.__metadata__[0].gain
        box.gain = 3.0
    """,
    "type parameter": """
        def g[T: Box](): pass
        Box.gain = 2.0
        f = lambda x: x * g.__type_params__[0].__bound__.gain
        Box.gain = 3.0
    """,
    "default of a type parameter": """
        class A[T = box, **P = ...]: pass
        f = lambda x: x * A.__type_params__[0].__default__.gain
        box.gain = 3.0
    """,
    "generic base": """
        class A[T]: pass
        class B(A[typing.Literal[2]]): pass
        f = lambda x: x * types.get_original_bases(B)[0].__args__[0].__args__[0]
        B.__orig_bases__ = (A[typing.Literal[3]],)
    """,
    **{
        f"class in {name}": f"Box.n = 2.0 \nf = lambda x, t={source}: x * {read}.n \nBox.n = 3.0"
        for name, source, read in [
            ("a union", "typing.Union[Box, None]", "typing.get_args(t)[0]"),
            ("a generic alias", "types.GenericAlias(Box, int)", "typing.get_origin(t)"),
        ]
    },
    "copy.replace": """
        @dataclasses.dataclass
        class A:
            scale: float = 1.0
            def __post_init__(self): self.gain = self.scale * G
        f = lambda x, a=A(): x * copy.replace(a, scale=1.0).gain
        G = 3.0
    """,
    "frozendict": "d = frozendict(a=box) \nf = lambda x: x * d['a'].gain \nbox.gain = 3.0",
    "frozendict subclass in a closure": """
        f = (lambda d: lambda x: x * d["a"][0])(type("A", (frozendict,), {})(a=(gains := [2.0])))
        gains[0] = 3.0
    """,
    "frozendict as an argument": """
        f, args = lambda x, d: x * d["a"].gain, (frozendict(a=box),)
        box.gain = 3.0
    """,
    "sentinel": """
        A, B = sentinel("UNSET"), sentinel("UNSET")
        value = A
        f = lambda x: x * (2 + (value is B))
        value = B
    """,
    "template string": "t = t'{box}' \nf = lambda x: x * t.values[0].gain \nbox.gain = 3.0",
    "new template string": "f = lambda x: x * t'{G:.1f}'.interpolations[0].value \nG = 3.0",
    "Placeholder": """
        g = functools.partial(lambda x, b: x * b.gain, functools.Placeholder, box)
        f = lambda x: g(x)
        box.gain = 3.0
    """,
    "unpacking in a comprehension": """
        f = lambda x: x * sum([*d.values() for d in [{**{0: G} for _ in "a"}]])
        G = 3.0
    """,
    "inlined any": "f = lambda x: x * (2 + any(v for v in [0])) \nany = lambda _: 1",
    "math.integer": "f = lambda x: x * math.integer.isqrt(int(G * G)) \nG = 3.0",
    "compression": """
        from compression import bz2, zstd
        f = lambda x: x * zstd.decompress(zstd.compress(bz2.decompress(data)))[0]
        data = bz2.compress(bytes([2]))
        data = bz2.compress(bytes([3]))
    """,
    "computed getattr with a default": """
        f = lambda x, b=box, name="GAIN".lower(): x * getattr(b, name, 1.5)
        box.gain = 3.0
    """,
    "computed hasattr": "f = lambda x, n='other': x * (2 + hasattr(box, n)) \nbox.other = 1",
    "lazy import of an imported module": """
        (stub := types.ModuleType("lazy_of_a_test")).gain = 2.0; sys.modules[stub.__name__] = stub
        lazy import lazy_of_a_test
        f = lambda x: x * lazy_of_a_test.gain
        stub.gain = 3.0
    """,
}

# Only `TraceGuard` detects these changes, on a new outer trace.
TRACE_ONLY_CHANGES = {
    "lock": "lock = threading.Lock() \nf = lambda x: x * (2 + lock.locked()) \nlock.acquire()",
    "attrgetter": "f = lambda x, g=operator.attrgetter('gain'): x * g(box) \nbox.gain = 3.0",
    "format string": "f = lambda x: x * float('{0.gain}'.format(box)) \nbox.gain = 3.0",
    "globals()": "f = lambda x: x * globals()['g'.upper()] \nG = 3.0",
    "eval": "f = lambda x: x * eval('G') \nG = 3.0",
    "state that pickling leaves out": """
        Box.__getstate__ = lambda self: None
        f = lambda x, g=operator.attrgetter("gain"): x * g(box)
        box.gain = 3.0
    """,
    "dictionary that the trace touches": """
        d = {"gain": 2.0}
        def f(x):
            d["gain"] = gain = d["gain"] + 0
            d["last"] = object()
            return x * gain
        d["gain"] = 3.0
    """,
    "cleared cache": """
        g = functools.cache(lambda: box.gain)
        f = lambda x: x * g()
        g(); box.gain = 3.0; g.cache_clear()
    """,
    "computed environment variable": """
        os.environ["OTHER_GAIN_OF_A_TEST"] = "2"
        f = lambda x: x * float(os.getenv("other_gain_of_a_test".upper()))
        os.environ["OTHER_GAIN_OF_A_TEST"] = "3"
    """,
    "module that appears": """
        sys.modules.pop("overrides_of_a_test", None)
        def f(x):
            try: from overrides_of_a_test import gain
            except ImportError: gain = 2.0
            return x * gain
        (stub := types.ModuleType("o")).gain = 3.0; sys.modules["overrides_of_a_test"] = stub
    """,
    "eval_str": """
        def g(gain: "G"): pass
        f = lambda x: x * annotationlib.get_annotations(g, eval_str=True)["gain"]
        G = 3.0
    """,
    "ForwardRef.evaluate": """
        f = lambda x, r=annotationlib.ForwardRef("G", module="case"): x * r.evaluate()
        G = 3.0
    """,
    "getmodule": "f = lambda x: x * inspect.getmodule(Box).G \nG = 3.0",
    "absl flag": """
        from absl import flags
        flags.DEFINE_float("gain", 2.0, "", flag_values=(values := flags.FlagValues()))
        values(["program"])
        f = lambda x: x * values.gain
        values.gain = 3.0
    """,
    "Linen interceptor": """
        import flax.linen as nn
        class A(nn.Module):
            def __call__(self, x): return x * 2
        f = lambda x: A().apply({}, x)
        context.enter_context(nn.intercept_methods(lambda call, a, k, _: call(*a, **k) * 1.5))
    """,
    "NumPyro handler": """
        import numpyro
        f = lambda x: x * numpyro.param("gain", 2.0)
        context.enter_context(numpyro.handlers.substitute(data={"gain": 3.0}))
    """,
}
CHANGES = EAGER_CHANGES | TRACE_ONLY_CHANGES


class Case:
    """Runs the source of one entry of `CHANGES` in a new module, up to its last line."""

    def __init__(self, name):
        setup, _, self._change_statement = textwrap.dedent(CHANGES[name]).strip().rpartition("\n")
        self.module = sys.modules["case"] = types.ModuleType("case")
        self._execute(_PRELUDE + setup)

    def _execute(self, code):
        exec(compile(code, "<case>", "exec"), vars(self.module))

    def change(self):
        """Run the last line of the source."""
        self._execute(self._change_statement)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.module.context.close()
