import pytest

from numbakern.runtime import lang as nl


@pytest.mark.parametrize("values", [range(-7, 9), range(-9, 7), range(7, -9, -1), range(120, 136)])
def test_a_table_whose_signs_a_gpu_would_get_wrong_is_refused(values):
    with pytest.raises(ValueError, match="just its first half"):
        nl.nibble_table(values)
