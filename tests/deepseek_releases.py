"""The names, types and shapes of DeepSeek's released tensors, as shards for write_hollow."""

import math

from bench.dummy_models import V3, V4_FLASH


def _under(prefix, tensors):
    return [(prefix + name, dtype, shape) for name, dtype, shape in tensors]


def _floats(dtype, **shapes):
    return [(f"{name}.weight", dtype, shape) for name, shape in shapes.items()]


def _mlp(matrix, names, width, hidden):
    gate, up, down = names
    return matrix(gate, width, hidden) + matrix(up, width, hidden) + matrix(down, hidden, width)


def v4_flash_shards(is_base):
    """Base has FP8 experts and float32 scales."""

    def fp8(name, rows, columns):
        blocks = [math.ceil(rows / 128), math.ceil(columns / 128)]
        scale = (f"{name}.scale", "F32" if is_base else "F8_E8M0", blocks)
        return [(f"{name}.weight", "F8_E4M3", [rows, columns]), scale]

    def fp4(name, rows, columns):
        scale = (f"{name}.scale", "F8_E8M0", [rows, columns // 32])
        return [(f"{name}.weight", "I8", [rows, columns // 2]), scale]

    def connection(name, outputs, scales):
        shapes = {"fn": [outputs, 4 * 4096], "base": [outputs], "scale": [scales]}
        return [(f"hc_{name}_{part}", "F32", shape) for part, shape in shapes.items()]

    def compressor(ratio, size):
        width = 2 * size if ratio == 4 else size
        tensors = _floats("BF16", wkv=[width, 4096], wgate=[width, 4096], norm=[size])
        return _under("compressor.", [*tensors, ("ape", "F32", [ratio, width])])

    def attention(ratio):
        tensors = [("attn_sink", "F32", [64]), *_floats("BF16", q_norm=[1024], kv_norm=[512])]
        tensors += fp8("wq_a", 1024, 4096) + fp8("wq_b", 32768, 1024) + fp8("wkv", 512, 4096)
        tensors += fp8("wo_a", 8192, 4096) + fp8("wo_b", 4096, 8192)
        if ratio > 0:
            tensors += compressor(ratio, 512)
        if ratio == 4:
            indexer = fp8("wq_b", 8192, 1024) + _floats("BF16", weights_proj=[64, 4096])
            tensors += _under("indexer.", indexer + compressor(ratio, 128))
        return _under("attn.", tensors)

    def experts(is_hashed):
        names = ("w1", "w3", "w2")
        table = ("gate.tid2eid", "I64", [129280, 6])
        tensors = [table if is_hashed else ("gate.bias", "F32", [256])]
        tensors += _floats("BF16", gate=[256, 4096])
        tensors += _under("shared_experts.", _mlp(fp8, names, 2048, 4096))
        for expert in range(256):
            tensors += _under(
                f"experts.{expert}.", _mlp(fp8 if is_base else fp4, names, 2048, 4096)
            )
        return _under("ffn.", tensors)

    def layer(number):
        tensors = _floats("BF16", attn_norm=[4096], ffn_norm=[4096])
        tensors += connection("attn", 24, 3) + connection("ffn", 24, 3)
        return tensors + attention(V4_FLASH["compress_ratios"][number]) + experts(number < 3)

    ending = _floats("BF16", norm=[4096]) + connection("head", 4, 1)
    block = layer(43) + ending + _floats("BF16", enorm=[4096], hnorm=[4096])
    block += fp8("e_proj", 4096, 4096) + fp8("h_proj", 4096, 4096)
    return [
        _floats("BF16", embed=[129280, 4096]),
        *(_under(f"layers.{number}.", layer(number)) for number in range(43)),
        _floats("BF16", head=[129280, 4096]) + ending,
        _under("mtp.0.", block),
    ]


def v4_flash_dspark_shards():
    """Flash-0731's three stages, each of which has the layer of Flash's MTP block."""
    own = ("mtp.0.e_proj", "mtp.0.h_proj", "mtp.0.enorm", "mtp.0.hnorm")
    ending = ("norm.", "hc_head_")
    block = [
        (name.removeprefix("mtp.0."), *rest)
        for name, *rest in v4_flash_shards(is_base=False)[-1]
        if not name.startswith(own)
    ]
    layer = [tensor for tensor in block if not tensor[0].startswith(ending)]
    first = [
        ("main_proj.weight", "F8_E4M3", [4096, 12288]),
        ("main_proj.scale", "F8_E8M0", [32, 96]),
    ]
    first += _floats("BF16", main_norm=[4096])
    last = _under("markov_head.", _floats("BF16", markov_w1=[129280, 256], markov_w2=[129280, 256]))
    last += _under("confidence_head.", _floats("BF16", proj=[1, 4352]))
    return [
        _under(f"mtp.{stage}.", tensors)
        for stage, tensors in enumerate([layer + first, layer, block + last])
    ]


def v2_marlin_shards():
    """AutoAWQ's Marlin layout of a V2 that was pruned to 80 experts."""
    names = ("gate_proj", "up_proj", "down_proj")

    def marlin(name, rows, columns):
        scales = (f"{name}.scales", "F16", [columns // 128, rows])
        return [(f"{name}.qweight", "I32", [columns // 16, 2 * rows]), scales]

    def layer(number):
        attention = _floats("F16", q_a_layernorm=[1536], kv_a_layernorm=[512])
        attention += marlin("q_a_proj", 1536, 5120) + marlin("q_b_proj", 128 * 192, 1536)
        attention += marlin("kv_a_proj_with_mqa", 576, 5120) + marlin("kv_b_proj", 128 * 256, 512)
        attention += marlin("o_proj", 5120, 128 * 128)
        mlp = _mlp(marlin, names, 12288, 5120)
        if number > 0:
            mlp = _floats("F16", gate=[80, 5120])
            mlp += _under("shared_experts.", _mlp(marlin, names, 2 * 1536, 5120))
            for expert in range(80):
                mlp += _under(f"experts.{expert}.", _mlp(marlin, names, 1536, 5120))
        norms = _floats("F16", input_layernorm=[5120], post_attention_layernorm=[5120])
        return norms + _under("self_attn.", attention) + _under("mlp.", mlp)

    ends = _under("model.", _floats("F16", embed_tokens=[102400, 5120], norm=[5120]))
    ends += _floats("F16", lm_head=[102400, 5120])
    return [ends, *(_under(f"model.layers.{number}.", layer(number)) for number in range(60))]


def v3_shards():
    hidden = V3["hidden_size"]

    def floats(name, *shape):
        return [(f"{name}.weight", "BF16", list(shape))]

    def fp8(name, *shape):
        blocks = [math.ceil(size / 128) for size in shape]
        return [(f"{name}.weight", "F8_E4M3", shape), (f"{name}.weight_scale_inv", "F32", blocks)]

    def mlp(name, width):
        inward = fp8(f"{name}.gate_proj", width, hidden) + fp8(f"{name}.up_proj", width, hidden)
        return inward + fp8(f"{name}.down_proj", hidden, width)

    def layer(number):
        tensors = floats("input_layernorm", hidden) + floats("post_attention_layernorm", hidden)
        tensors += floats("self_attn.q_a_layernorm", 1536) + floats("self_attn.kv_a_layernorm", 512)
        tensors += fp8("self_attn.q_a_proj", 1536, hidden) + fp8("self_attn.q_b_proj", 24576, 1536)
        tensors += fp8("self_attn.kv_a_proj_with_mqa", 576, hidden)
        tensors += fp8("self_attn.kv_b_proj", 32768, 512) + fp8("self_attn.o_proj", hidden, 16384)
        if number < V3["first_k_dense_replace"]:
            tensors += mlp("mlp", 18432)
        else:
            tensors += floats("mlp.gate", 256, hidden) + mlp("mlp.shared_experts", 2048)
            tensors += [("mlp.gate.e_score_correction_bias", "F32", [256])]
            for expert in range(256):
                tensors += mlp(f"mlp.experts.{expert}", 2048)
        if number == V3["num_hidden_layers"]:
            tensors += floats("enorm", hidden) + floats("hnorm", hidden)
            tensors += floats("eh_proj", hidden, 2 * hidden) + floats("shared_head.norm", hidden)
            tensors += floats("embed_tokens", *table) + floats("shared_head.head", *table)
        return [(f"model.layers.{number}.{name}", *rest) for name, *rest in tensors]

    table = (V3["vocab_size"], hidden)
    ends = floats("model.embed_tokens", *table) + floats("lm_head", *table)
    return [ends + floats("model.norm", hidden), *map(layer, range(62))]
