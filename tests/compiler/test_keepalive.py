"""A lowered module has at most one `LoweringRecord` in its `keepalive`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from cachekit import cached_subfunction
from cachekit._jax.keepalive import LoweringRecord, attach_record, merge_keepalive


def get_keepalive(function):
    return jax.jit(function).lower(np.float32(1))._lowering.compile_args["keepalive"]


def test_calls_share_one_record():
    sine = cached_subfunction(jnp.sin)
    cosine = cached_subfunction(jnp.cos)
    (record,) = get_keepalive(lambda x: sine(cosine(x)))
    assert len(set(record.programs)) == 2
    assert record.reads_compiler_options and not record.inlines_subfunction
    with pytest.raises(TypeError, match="pickle"):
        pickle.dumps(record)


def test_module_without_calls_has_no_record():
    assert not get_keepalive(lambda x: x + 1)


def test_record_without_programs_unpickles_without_cachekit():
    assert b"cachekit" not in pickle.dumps(LoweringRecord(inlines_subfunction=True))


def test_merge_combines_records_and_keeps_foreign_objects():
    target = []
    record = attach_record(target)
    foreign_object = object()
    merge_keepalive(target, [LoweringRecord(["first"], inlines_subfunction=True), foreign_object])
    merge_keepalive(target, [LoweringRecord(["second"])])
    assert target == [record, foreign_object]
    assert record.programs == ["first", "second"] and record.inlines_subfunction
