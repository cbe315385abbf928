from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from netkiln.compress.fp16.exponents import DifferenceBounds

UNKNOWNS, VALUES = 4, range(-3, 4)
unknown = st.integers(0, UNKNOWNS - 1)


@given(st.lists(st.tuples(unknown, unknown, st.floats(-4, 4)), min_size=4, max_size=12))
def test_bounds_allow_what_trying_every_value_allows(wishes):
    bounds, solutions = DifferenceBounds(UNKNOWNS), [(0, *rest) for rest in product(VALUES, repeat=UNKNOWNS - 1)]
    for number in range(1, UNKNOWNS):
        assert bounds.limit(number, 0, max(VALUES)) and bounds.limit(0, number, -min(VALUES))
    for first, second, most in wishes:
        left = [values for values in solutions if values[first] - values[second] <= most]
        assert bounds.limit(first, second, most) == bool(left)
        solutions = left or solutions
        for number in range(UNKNOWNS):
            assert {value for value in VALUES if bounds.allows(number, value)} == {row[number] for row in solutions}
