"""Hypothesis strategies."""

from hypothesis import strategies as st

_scalars = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8)
)
json_values = st.recursive(
    _scalars | st.sampled_from(["\ud83d", "\0", "agent:a:b"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)
