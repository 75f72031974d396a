"""The host queues a step before it has seen the tokens of the one before."""

import json

from tests import prediction_blocks
from tests.gpu.harness import serve
from tests.serving.harness import in_parallel, random_tokens

SETTINGS = [
    {"repetition_penalty": 1.5, "logprobs": 1},
    {"frequency_penalty": 1.0, "logit_bias": {"5": 6}, "stop_token_ids": [5], "min_tokens": 6},
    {"structured_outputs": {"regex": "[a-f]{4}"}, "presence_penalty": 1.0},
    {"prompt": random_tokens(70), "presence_penalty": 2.0},
]


def test_mixed_requests_in_a_group_get_what_each_gets_alone(conclave, tmp_path):
    model = prediction_blocks.build("glm4-moe", tmp_path)
    config = json.dumps({"method": "mtp", "num_speculative_tokens": 2})
    group = serve(conclave, model, "--deterministic", "--speculative-config", config, ranks=2)
    plain = serve(conclave, model, "--deterministic", "--enforce-eager")
    common = {"prompt": random_tokens(5), "max_tokens": 12, "temperature": 3, "seed": 1}
    requests = [common | each for each in SETTINGS]
    together = in_parallel(lambda request: group.complete(**request), requests)
    assert together == [plain.complete(**request) for request in requests]
    assert group.metric("spec_decode_num_accepted_tokens_total") > 0
