"""`ObjectState` distinguishes objects that have the same name or the same repr."""

import functools

import jax
import numpy as np
import scipy.special

from cachekit._trace_cache.guards import are_equivalent, state_readers


class Axis:
    def __init__(self, size):
        self.size = size

    def __repr__(self):
        return "Axis"


def test_ufuncs_are_identified_by_module_and_name():
    assert not are_equivalent(np.exp2, scipy.special.exp2)
    assert state_readers.USER_READER(np.frompyfunc(abs, 1, 1)).opaque_description


def test_sharding_state_includes_its_axis_objects():
    def make_sharding(size):
        mesh = jax.sharding.Mesh(jax.devices()[:1], (Axis(size),))
        return jax.NamedSharding(mesh, jax.P())

    assert not are_equivalent(make_sharding(2), make_sharding(3))


def test_cached_property_state_includes_the_attributes_of_a_subclass():
    class Scaled(functools.cached_property):
        def __init__(self, gain):
            super().__init__(abs)
            self.gain = gain

    assert are_equivalent(Scaled(2), Scaled(2))
    assert not are_equivalent(Scaled(2), Scaled(3))


def test_native_object_that_reduces_to_a_name_in_user_code_is_unreadable():
    class Named(complex):
        def __reduce__(self):
            return "NAMED"

    assert state_readers.USER_READER(Named(2)).opaque_description
