"""No array of a block exceeds the 32-bit sizes of cuBLAS and of the generated kernels."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubp.backends.cuda.launches import is_indexable
from gpubp.backends.cuda.limits import MAX_ELEMENTS, plan_block_rows
from gpubp.objective.batch_evaluator import estimate_workload

widths = st.integers(0, 24).flatmap(lambda bits: st.integers(1, 1 << bits))


@given(
    layers=st.lists(widths, min_size=2, max_size=4),
    members=st.integers(1, 5),
    itemsize=st.sampled_from([4, 8]),
    is_streamed=st.booleans(),
    block_bytes=st.integers(24, 44).map(lambda bits: 1 << bits),
)
def test_no_array_of_a_block_overflows(layers, members, itemsize, is_streamed, block_bytes):
    workload = estimate_workload(layers[:3], 1 << 40, itemsize, False, members=members)
    source_widths = [layers[0], layers[:3][-1], members]
    streamed_width = sum(source_widths) * is_streamed
    row_count = plan_block_rows(workload, source_widths, streamed_width, block_bytes)
    assert 1 <= row_count * max(layers[0], members * max(layers[1:3])) <= MAX_ELEMENTS


def test_a_wide_resident_input_limits_the_rows():
    workload = estimate_workload((100_000, 1), 10**6, 4, False)
    assert plan_block_rows(workload, [100_000, 1], 0, 2 << 30) == 21_474


def test_a_row_beyond_the_limit_is_rejected():
    workload = estimate_workload((1 << 31, 1), 1, 4, False)
    with pytest.raises(ValueError, match="2,147,483,648 values, but CUDA allows 2,147,483,647"):
        plan_block_rows(workload, [1 << 31, 1], 0, 2 << 30)


@pytest.mark.parametrize(
    ("shape", "byte_strides", "expected"),
    [
        ((1 << 15, 1 << 15), (4 << 15, 4), True),
        ((16, 1 << 12), (4, 4 << 20), False),  # a few rows of a large column-major matrix
        ((3, 2), (-8, 4), False),
        ((0, 2), (8, 4), False),
    ],
)
def test_a_kernel_is_given_only_arrays_that_its_indices_reach(shape, byte_strides, expected):
    assert is_indexable(shape, byte_strides, 4) == expected
