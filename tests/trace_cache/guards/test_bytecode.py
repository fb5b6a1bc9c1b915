"""The bytecode analysis covers the opcodes and the compiled idioms of this Python version."""

import dis

import pytest

from cachekit._trace_cache.guards import bytecode, identity_analysis


def compile_function(source):
    namespace = {}
    exec(source, namespace)
    return namespace["f"].__code__


def test_every_opcode_that_reads_a_name_or_a_constant_is_classified():
    with_operand = {*dis.hasname, *dis.hasconst, *dis.hasfree, *dis.haslocal}
    readers = {
        name
        for name, opcode in dis.opmap.items()
        if opcode < 256  # The others are pseudo-instructions of the compiler.
        and not name.startswith("INSTRUMENTED_")
        and (
            "LOAD_" in name
            or (opcode in with_operand and not name.startswith(("STORE_", "DELETE_", "MAKE_CELL")))
        )
    }
    assert readers == bytecode.CLASSIFIED_OPCODES


@pytest.mark.parametrize(
    ("expression", "is_reflection"),
    [
        ("getattr(a, 'x')", False),
        ("getattr(a, 'x', None)", False),
        ("getattr(a.b.c, 'x', 1)", False),
        ("getattr(CONFIG, 'x', b)", False),
        ("hasattr(a, 'x')", False),
        ("getattr(a, b)", True),
        ("getattr(a, b, 'x')", True),
        ("getattr(find('x'), b)", True),
        ("getattr(a.find('x', 1), b)", True),
        ("getattr(a, 'x' + b)", True),
        ("hasattr(a, b)", True),
        ("map(getattr, a, b)", True),
    ],
)
def test_getattr_is_reflection_unless_its_name_is_a_literal(expression, is_reflection):
    code = compile_function(f"f = lambda a, b: {expression}")
    assert bytecode.analyze_name_usage(code).uses_reflection == is_reflection


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("a is None", False),
        ("a is not True", False),
        ("a is ...", False),
        ("all(x for x in a)", False),
        ("a is b", True),
        ("[a is (b if a else None), 1, 2, a, b]", True),
        ("id(a)", True),
    ],
)
def test_identity_comparison_with_a_constant_is_ignored(expression, expected):
    code = compile_function(f"f = lambda a, b: {expression}")
    assert identity_analysis._has_identity_comparison(code) == expected


def test_imports_are_read_with_their_level_and_members():
    code = compile_function("def f():\n import a.b\n from ..c import d, e")
    assert bytecode.analyze_name_usage(code).imports == {(0, "a.b", ()), (2, "c", ("d", "e"))}


def test_digest_ignores_the_line_number_of_a_nested_class():
    def get_digest(line_count, gain):
        source = "\n" * line_count + f"def f():\n class A:\n  size = 1\n  gain = {gain}"
        return bytecode.compute_code_digest(compile_function(source))

    assert get_digest(0, 2.0) == get_digest(1, 2.0) == get_digest(1000, 2.0)
    assert get_digest(0, 2.0) != get_digest(0, 3.0)
    assert get_digest(0, 2) != get_digest(0, 3)
