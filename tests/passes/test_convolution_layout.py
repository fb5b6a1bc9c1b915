"""A subfunction uses only the convolution layout that XLA optimizes inside a loop."""

import re

import jax
import numpy as np
import pytest
from helpers import assert_same
from jax import lax

from cachekit import cached_subfunction
from cachekit._compiler import lookup


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (("NCHW", "OIHW", "NCHW"), {"padding": [(0, 1), (2, 1)], "rhs_dilation": (1, 2)}),
        (("NHWC", "HWIO", "NHWC"), {"padding": "SAME"}),
        (("WCNH", "IWOH", "CHWN"), {"padding": "VALID"}),
    ],
)
def test_convolution_and_its_gradient_are_canonical_and_match_inline(layout, options):
    sizes = {"N": 2, "C": 3, "H": 7, "W": 9}, {"O": 4, "I": 3, "H": 3, "W": 2}
    generator = np.random.default_rng(0)
    args = [
        generator.normal(size=[size[axis] for axis in axes]).astype(np.float32)
        for size, axes in zip(sizes, layout, strict=False)
    ]

    @jax.jit
    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, (2, 1), dimension_numbers=layout, **options)

    def compute_gradient(function):
        return jax.jit(jax.value_and_grad(lambda *xs: (function(*xs) ** 2).sum(), (0, 1)))(*args)

    lookup._recent_programs.clear()
    assert_same(compute_gradient(cached_subfunction(convolve)), compute_gradient(convolve), 1e-4)
    modules = (
        program.executable.result().loaded.hlo_modules()[0].to_string()
        for program in lookup._recent_programs
    )
    assert set(re.findall(r"dim_labels=([\w>-]+)", "".join(modules))) == {"b01f_01io->b01f"}
