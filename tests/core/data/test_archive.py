import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from muster.core.data.archive import Format
from muster.core.system.errors import DamagedFile, MusterError

FORMAT = Format("sample", 1)

any_array = arrays.arrays(
    st.sampled_from(["f4", "f8", "i8", "u1", "bool"]), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
)
keys = st.sampled_from(["", "a", "a'", "0", 0, 1, "a/0", "$array", "$items"])
trees = st.recursive(
    any_array | any_array.map(np.transpose) | st.integers() | st.sampled_from(["", "é\n"]) | st.none(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(keys, children, max_size=3),
    max_leaves=8,
)


def comparable(tree):
    if isinstance(tree, np.ndarray):
        return ("array", tree.dtype, tree.shape, tree.tobytes())
    if isinstance(tree, dict):
        return {key: comparable(item) for key, item in tree.items()}
    return [comparable(item) for item in tree] if isinstance(tree, list) else tree


@given(trees)
def test_any_tree_comes_back_whole(tree):
    assert comparable(FORMAT.load(FORMAT.dump({"tree": tree}), "file")) == comparable({"tree": tree})


def test_no_changed_byte_and_no_cut_gives_other_contents():
    tree = {"weights": np.arange(6, dtype=np.float32).reshape(2, 3), "version": 7}
    data = FORMAT.dump(tree)
    for position in range(len(data)):
        with pytest.raises(DamagedFile, match=r"policy\.bin"):
            FORMAT.load(data[:position], "policy.bin")
        with pytest.raises(MusterError, match=r"policy\.bin"):
            FORMAT.load(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :], "policy.bin")


def test_another_kind_or_a_newer_format_is_named():
    with pytest.raises(DamagedFile, match="is a fragment, not a sample"):
        FORMAT.load(Format("fragment", 1).dump({}), "file")
    with pytest.raises(MusterError, match=r"format 2.*Upgrade"):
        FORMAT.load(Format("sample", 2).dump({}), "file")
