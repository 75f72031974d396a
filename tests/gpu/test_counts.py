import pytest
from gpu_counts import topics


@pytest.mark.usefixtures("emulated")
@pytest.mark.parametrize("topic", topics.NAMES)
def test_no_count_is_over_its_limit(topic, build_folder):
    counts = list(topics.counts_of(topic, build_folder))
    assert counts
    assert [str(count) for count in counts if not count.holds] == []
