"""A few layers of each newer family at its real widths, to be served with `--load-format dummy`.

Each has every kind of layer of its family. Its tiny twin is small enough for the host harness.
"""

from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]


@dataclass(frozen=True)
class Cut:
    config: Config
    shrinking: Config
    drafter: str  # a method of --speculative-config

    @property
    def tiny(self) -> Config:
        return {**self.config, "vocab_size": 320, "hidden_size": 64, **self.shrinking}


COMMON: Config = {"vocab_size": 8192, "max_position_embeddings": 131072}
FP8: Config = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
STREAMS: Config = {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "swiglu_limit": 10.0}
INDEXER: Config = {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048}
TINY_INDEXER: Config = {"index_n_heads": 8, "index_head_dim": 64, "index_topk": 28}
TINY_MLPS: Config = {"intermediate_size": 32, "moe_intermediate_size": 32}

V41_FLASH = Cut(
    {
        **COMMON,
        **STREAMS,
        **INDEXER,
        "architectures": ["DeepseekV41ForCausalLM"],
        "quantization_config": {**FP8, "weight_block_size": [32, 32], "expert_dtype": "fp4"},
        "hidden_size": 5120,
        "num_hidden_layers": 4,
        "rms_norm_eps": 1e-20,
        "num_attention_heads": 64,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "q_lora_rank": 1280,
        "o_lora_rank": 1024,
        "o_groups": 8,
        "sliding_window": 128,
        "compress_ratios": [0, 2, 1, 1, 0, 0, 0],
        "kv_source_layer_ids": [1, 2],
        "index_source_layer_ids": [1, 2, 3],
        "index_topk": 512,
        "candidate_source_layer_id": 2,
        "candidate_topk_blocks": 2048,
        "candidate_block_size": 8,
        "n_routed_experts": 16,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 2304,
        "engram_layer_ids": [1],
        "engram_num_embeddings": [384006168],
        "engram_max_ngram_size": 4,
        "engram_vocab_size": 16000000,
        "engram_n_heads": 8,
        "engram_head_dim": 256,
        "engram_pad_token_id": 2,
        "engram_compressed_vocab_size": 250,
        "num_nextn_predict_layers": 3,
        "dspark_block_size": 5,
        "dspark_noise_token_id": 3,
        "dspark_target_layer_ids": [1, 2, 3],
        "dspark_markov_rank": 256,
        "dspark_n_routed_experts": 8,
        "dspark_num_experts_per_tok": 3,
    },
    {
        **TINY_INDEXER,
        "moe_intermediate_size": 32,
        "num_attention_heads": 2,
        "head_dim": 64,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "sliding_window": 16,
        "candidate_topk_blocks": 6,
        "engram_head_dim": 32,
        "dspark_markov_rank": 8,
    },
    "dspark",
)

GLM_5_LAYERS: Config = {
    **COMMON,
    **INDEXER,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "kv_lora_rank": 512,
    "v_head_dim": 256,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 16,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "quantization_config": FP8,
}
TINY_GLM_5_LAYERS: Config = {
    **TINY_INDEXER,
    **TINY_MLPS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 32,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
GLM_52 = Cut(
    {
        **GLM_5_LAYERS,
        "architectures": ["GlmMoeDsaForCausalLM"],
        "hidden_size": 6144,
        "num_hidden_layers": 2,
        "first_k_dense_replace": 0,
        "indexer_types": ["full", "shared"],
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64,
    },
    TINY_GLM_5_LAYERS,
    "mtp",
)
GLM_53_FLASH = Cut(
    {
        **GLM_5_LAYERS,
        **STREAMS,
        "architectures": ["Glm5NextForConditionalGeneration"],
        "hidden_size": 4096,
        "num_hidden_layers": 4,
        "layer_types": [*["linear_attention"] * 3, "deepseek_sparse_attention"],
        "mlp_layer_types": ["dense", *["sparse"] * 3],
        "linear_attn_config": {"num_heads": 64, "head_dim": 128, "gate_lower_bound": -5.0},
        "index_kpool": 4,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 256,
        "qk_rope_head_dim": 0,
    },
    {
        **TINY_GLM_5_LAYERS,
        "linear_attn_config": {"num_heads": 2, "head_dim": 32, "gate_lower_bound": -5.0},
    },
    "mtp",
)

QWEN_LAYERS: Config = {
    **COMMON,
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 64,
}
TINY_QWEN_LAYERS: Config = {
    "num_attention_heads": 4,
    "head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_experts": 16,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
}
QWEN_35 = Cut(
    {
        **QWEN_LAYERS,
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "linear_num_value_heads": 32,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    TINY_QWEN_LAYERS,
    "mtp",
)
QWEN_38_FLASH_NEXT = Cut(
    {
        **QWEN_LAYERS,
        "architectures": ["Qwen4ExpForCausalLM"],
        "hidden_size": 2560,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "output_gate_type": "sigmoid",
        "num_experts_per_tok": 10,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "hc_count": 4,
        "hc_lowrank": 320,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "indexer_head_dim": 128,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "eos_token_id": 0,
        "ple_layer_ids": [2],
        "ple_embed_dim": 2560,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20000000,
        "split_ngram_parts": 128,
    },
    {
        **TINY_QWEN_LAYERS,
        "hc_lowrank": 16,
        "indexer_budget": 28,
        "indexer_head_dim": 32,
        "ple_embed_dim": 64,
        "split_ngram_parts": 4,
    },
    "mtp",
)

GPT_OSS = Cut(
    {
        **COMMON,
        "architectures": ["GptOssForCausalLM"],
        "quantization_config": {"quant_method": "mxfp4"},
        "hidden_size": 2880,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 128,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
        },
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
    },
    {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32},
    "ngram",
)
MINIMAX_M2 = Cut(
    {
        **COMMON,
        "architectures": ["MiniMaxM2ForCausalLM"],
        "quantization_config": FP8,
        "hidden_size": 3072,
        "num_hidden_layers": 3,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rotary_dim": 64,
        "intermediate_size": 1536,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
    },
    {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32},
    "ngram",
)
GEMMA_4 = Cut(
    {
        **COMMON,
        "architectures": ["Gemma4ForCausalLM"],
        "hidden_size": 2816,
        "hidden_size_per_layer_input": 0,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "sliding_window": 1024,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "num_global_key_value_heads": 2,
        "global_head_dim": 512,
        "attention_k_eq_v": True,
        "final_logit_softcapping": 30.0,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 1e6,
                "partial_rotary_factor": 0.25,
            },
        },
        "intermediate_size": 2112,
        "enable_moe_block": True,
        "num_experts": 32,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    {
        **TINY_MLPS,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "global_head_dim": 64,
    },
    "ngram",
)

CUTS = {
    "DeepSeek-V4.1-Flash": V41_FLASH,
    "GLM-5.2": GLM_52,
    "GLM-5.3-Flash": GLM_53_FLASH,
    "Qwen3.5-35B-A3B": QWEN_35,
    "Qwen3.8-Flash-Next": QWEN_38_FLASH_NEXT,
    "gpt-oss": GPT_OSS,
    "MiniMax-M2": MINIMAX_M2,
    "Gemma-4-26B-A4B": GEMMA_4,
}
