"""What a model's weights decide about the rows that its ranks exchange."""

import statistics

from gpu_checks.parity import MEDIAN_ERROR

from tests.gpu.harness import config_only, serve
from tests.serving.harness import random_tokens


def test_only_block_fp8_experts_get_fp8_rows_and_never_when_deterministic(
    conclave, tiny_model, tmp_path
):
    prompt = random_tokens(40)

    def model(name, **config):
        sizes = {"hidden_size": 128, "moe_intermediate_size": 128}
        return config_only(tiny_model("qwen3-moe"), tmp_path / name, **sizes, **config)

    def scores(folder, *flags, ranks):
        server = serve(conclave, folder, "--load-format", "dummy", *flags, ranks=ranks)
        rows = server.complete(prompt, max_tokens=1, prompt_logprobs=0)["prompt_logprobs"][1:]
        return [row[str(token)]["logprob"] for token, row in zip(prompt[1:], rows, strict=True)]

    def error_of_two_ranks(folder, alone):
        pairs = zip(scores(folder, ranks=2), alone, strict=True)
        return statistics.median(abs(a - b) for a, b in pairs)

    plain = model("plain")
    fp8 = model("fp8", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    alone = scores(fp8, "--deterministic", ranks=1)
    assert scores(fp8, "--deterministic", ranks=2) == alone
    bfloat16_error = error_of_two_ranks(plain, scores(plain, "--deterministic", ranks=1))
    # E4M3 keeps 4 bits to bfloat16's 8, so it errs up to 16 times as much.
    assert 2 * bfloat16_error < error_of_two_ranks(fp8, alone) < 16 * MEDIAN_ERROR
