"""The benchmark of one rank of a group. Its program fails if a step's logits are not finite."""

import gpu_rank
import pytest
from gpu_rank import TINY_GROUPS, Load, Result, Serving


@pytest.fixture
def kernel_bench(emulated, build_folder):
    return build_folder / "bench/kernel_bench_host"


@pytest.mark.parametrize(
    ("model", "serving"),
    [
        ("V3", Serving("fp8")),
        ("V3", Serving("bfloat16", deterministic=True)),
        ("V4-Flash", Serving("bfloat16")),
        ("V4-Flash", Serving("fp8", deterministic=True)),
    ],
    ids=str,
)
def test_the_rank_computes_its_share_of_the_groups_assignments(kernel_bench, model, serving):
    group = TINY_GROUPS[model]
    # 3 streams are padded to 4, and a smaller step follows in the same cache.
    results = list(gpu_rank.run(kernel_bench, group, Load((3, 1), 140, steps=2), serving))
    assert [result.streams for result in results] == [3, 1]
    for result in results:
        # That is 1 / ranks of the group's. Only the rank's own rows are routed by chance.
        share = result.streams * group.config["num_experts_per_tok"]
        assert result.assignments == pytest.approx(share, rel=0.25)
        assert result.distinct_experts == group.config["n_routed_experts"] / group.ranks


def test_a_cache_that_does_not_fit_is_refused(kernel_bench, capfd):
    load = Load((256,), context=100_000, steps=1)
    with pytest.raises(RuntimeError, match="status 1"):
        list(gpu_rank.run(kernel_bench, TINY_GROUPS["V3"], load, Serving(deterministic=True)))
    assert "a KV cache of" in capfd.readouterr().err


def test_a_scaled_speed_is_called_an_estimate():
    whole = gpu_rank.REAL_GROUPS["V3"]
    result = Result(1, 0.002, assignments=8, distinct_experts=8, device="")
    assert gpu_rank.describe(result, whole, whole).startswith("2.00 ms a step, 500.0 tokens/s")
    assert gpu_rank.describe(result, gpu_rank.cut_down(whole, 2), whole).startswith(
        "2.00 ms for 2 layers; scaled to 61, an estimated 61.00 ms a step, 16.4 tokens/s"
    )
