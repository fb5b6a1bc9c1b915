"""`ObjectContents` has the attributes that the guards compare, and restores them."""

from cachekit._trace_cache.guards.object_contents import create_empty, read_contents, write_contents
from cachekit._trace_cache.guards.state_readers import USER_READER


class Base:
    __slots__ = "gain", "offset", "unset"


class Derived(Base):
    gain = 0  # Shadows the slot, so an instance stores `gain` in its `__dict__`.


def test_shadowed_slot_is_read_and_restored():
    value = Derived()
    Base.gain.__set__(value, 1)
    value.gain = 2
    value.offset = 3
    contents = read_contents(value)
    assert contents.attributes == {"gain": 2, "gain'": 1, "offset": 3}
    assert contents.attributes == USER_READER(value).attributes

    copy = create_empty(Derived)
    write_contents(copy, contents)
    assert (Base.gain.__get__(copy), copy.gain, copy.offset) == (1, 2, 3)
