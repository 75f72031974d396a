"""The settings of the tests' small checkpoints, which tests/tiny_models.py has transformers write.

Sizes are odd on purpose: none is a multiple of a vector's width unless the family demands it.
"""

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Recipe:
    model_type: str
    dtype: str
    settings: dict
    saving: dict = field(default_factory=dict)
    # With these, the model is multimodal and `settings` are its text_config.
    vision: dict | None = None


QWEN3_MOE = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
QWEN2_WINDOW = {"use_sliding_window": True, "sliding_window": 23}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
GEMMA_3 = {"num_hidden_layers": 3, "sliding_window": 19, "query_pre_attn_scalar": 13}
GEMMA_4 = {
    "num_hidden_layers": 3,
    "sliding_window": 19,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "global_head_dim": 40,
    "hidden_size_per_layer_input": 0,
}
GLM_MOE = {
    "num_hidden_layers": 3,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 37,
    "routed_scaling_factor": 2.5,
}
GLM_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "num_heads": 2,
    "intermediate_size": 16,
    "out_hidden_size": 16,
    "image_size": 28,
}
GLM_VISION_TEXT = {
    "hidden_size": 120,
    "head_dim": 20,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5e3,
        "partial_rotary_factor": 0.5,
        "mrope_section": [1, 2, 2],
    },
}

CASES = {
    "qwen3-moe": Recipe(
        "qwen3_moe",
        "bfloat16",
        {**QWEN3_MOE, "norm_topk_prob": True},
        saving={"max_shard_size": "200KB"},
    ),
    "qwen3-moe-fused-yarn": Recipe(
        "qwen3_moe",
        "bfloat16",
        {
            **QWEN3_MOE,
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "norm_topk_prob": False,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 5e4,
                "factor": 8.0,
                "original_max_position_embeddings": 256,
            },
        },
        saving={"save_original_format": False},
    ),
    # The exception: real models' sizes are round, and those select a GPU's fast kernels.
    "qwen3-moe-aligned": Recipe(
        "qwen3_moe",
        "bfloat16",
        {
            **QWEN3_MOE,
            "vocab_size": 1100,  # is loaded in several bands
            "hidden_size": 320,
            "num_attention_heads": 4,
            "head_dim": 64,
            "moe_intermediate_size": 64,
            "norm_topk_prob": True,
        },
    ),
    "qwen2-moe": Recipe(
        "qwen2_moe",
        "bfloat16",
        {
            **QWEN3_MOE,
            **QWEN2_WINDOW,
            "num_hidden_layers": 5,
            "max_window_layers": 3,
            "mlp_only_layers": [1],
            "shared_expert_intermediate_size": 53,
            "norm_topk_prob": True,
        },
    ),
    "mixtral": Recipe(
        "mixtral",
        "float16",
        {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 40},
    ),
    "granite-moe": Recipe(
        "granitemoe",
        "bfloat16",
        {
            "hidden_size": 108,
            "head_dim": 18,
            "num_key_value_heads": 3,
            "intermediate_size": 29,
            "num_local_experts": 9,
            "num_experts_per_tok": 4,
            "tie_word_embeddings": True,
            "embedding_multiplier": 1.5,
            "attention_multiplier": 0.3,
            "residual_multiplier": 0.7,
            "logits_scaling": 0.4,
        },
    ),
    "olmoe": Recipe(
        "olmoe",
        "bfloat16",
        {
            # transformers sizes the norms as if the heads divided the hidden size.
            "hidden_size": 132,
            "intermediate_size": 37,
            "num_experts": 7,
            "num_experts_per_tok": 3,
            "attention_bias": True,
            "norm_topk_prob": True,
        },
    ),
    "llama": Recipe(
        "llama",
        "float32",
        {
            "attention_bias": True,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5e3,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
    ),
    "mistral": Recipe("mistral", "bfloat16", {"sliding_window": 27}),
    # transformers loads this one as Ministral.
    "mistral-layer-types": Recipe(
        "mistral",
        "bfloat16",
        {"sliding_window": 27, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2": Recipe(
        "qwen2",
        "bfloat16",
        {
            **QWEN2_WINDOW,
            "num_hidden_layers": 3,
            "max_window_layers": 1,
            "rope_parameters": {**YARN, "rope_theta": 1e6},
        },
    ),
    "qwen3": Recipe(
        "qwen3",
        "bfloat16",
        {
            "num_hidden_layers": 3,
            "num_key_value_heads": 1,
            "use_sliding_window": True,
            "sliding_window": 23,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        },
    ),
    "gemma3-text": Recipe(
        "gemma3_text",
        "bfloat16",
        {
            **GEMMA_3,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "query_pre_attn_scalar": 200,
            "sliding_window_pattern": 2,
        },
    ),
    "gemma3": Recipe(
        "gemma3",
        "bfloat16",
        {
            **GEMMA_3,
            "layer_types": ["full_attention", "sliding_attention", "full_attention"],
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "rope_theta": 2e5, "factor": 8.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 3e3},
            },
        },
        vision={
            "num_hidden_layers": 1,
            "hidden_size": 16,
            "num_attention_heads": 2,
            "intermediate_size": 16,
        },
    ),
    "glm4": Recipe("glm4", "bfloat16", {"head_dim": 28}),
    "glm4v": Recipe("glm4v", "bfloat16", GLM_VISION_TEXT, vision=GLM_VISION),
    "glm4-moe": Recipe(
        "glm4_moe",
        "bfloat16",
        {
            **GLM_MOE,
            "head_dim": 28,
            "n_group": 4,
            "topk_group": 2,
            "n_shared_experts": 2,
            "use_qk_norm": True,
        },
    ),
    "glm4v-moe": Recipe(
        "glm4v_moe",
        "bfloat16",
        {
            **GLM_MOE,
            **GLM_VISION_TEXT,
            "norm_topk_prob": False,
            "first_k_dense_replace": 2,
            "hidden_act": "gelu_pytorch_tanh",
        },
        vision=GLM_VISION,
    ),
}

# These have GQA with sinks, sigmoid routing or Gemma 4's norms. Only their outputs are compared.
VARIANT_CASES = {
    "gpt-oss": Recipe(
        "gpt_oss",
        "bfloat16",
        {
            "num_local_experts": 7,
            "num_experts_per_tok": 3,
            "sliding_window": 23,
            "rope_parameters": {**YARN, "rope_theta": 1.5e5, "truncate": False},
        },
    ),
    "minimax-m2": Recipe(
        "minimax_m2", "bfloat16", {"num_local_experts": 7, "num_experts_per_tok": 3}
    ),
    "gemma4-text": Recipe("gemma4_text", "bfloat16", GEMMA_4),
    "gemma4-unified": Recipe(
        "gemma4_unified_text", "bfloat16", {**GEMMA_4, "attention_k_eq_v": True}
    ),
    "gemma4-moe": Recipe(
        "gemma4_text",
        "bfloat16",
        {
            **GEMMA_4,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "final_logit_softcapping": 6.0,
            "enable_moe_block": True,
            "num_experts": 7,
            "top_k_experts": 3,
            "moe_intermediate_size": 37,
        },
    ),
}

LATENT = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 6,
    "head_dim": 10,
    "q_lora_rank": 29,
    "kv_lora_rank": 34,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 10,
    "v_head_dim": 19,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 37,
}
# With few heads, many tokens would tie at an index score of zero.
INDEXER = {"index_n_heads": 25, "index_head_dim": 14, "index_topk": 28}
COMPRESSED = {
    "num_hidden_layers": 3,
    "num_key_value_heads": 1,
    "head_dim": 24,
    "qk_rope_head_dim": 6,
    "q_lora_rank": 29,
    "o_groups": 3,
    "o_lora_rank": 17,
    "compress_ratios": [0, 4, 128, 0],
    "sliding_window": 21,
    **INDEXER,
    "index_topk": 9,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "intermediate_size": 37,
    "moe_intermediate_size": 37,
    "num_hash_layers": 1,
    "swiglu_limit": 1.5,
    "rope_parameters": YARN,
}

# These have latent attention.
DEEPSEEK_CASES = {
    "deepseek-v2": Recipe(
        "deepseek_v2",
        "float16",
        {
            **LATENT,
            "topk_method": "group_limited_greedy",
            "n_group": 4,
            "topk_group": 2,
            "routed_scaling_factor": 3.0,
            "rope_parameters": {
                **YARN,
                "rope_theta": 1e4,
                "mscale": 0.707,
                "mscale_all_dim": 0.707,
            },
        },
    ),
    "deepseek-v2-lite": Recipe("deepseek_v2", "bfloat16", {**LATENT, "q_lora_rank": None}),
    "deepseek-v3": Recipe(
        "deepseek_v3",
        "bfloat16",
        {
            **LATENT,
            "n_group": 4,
            "topk_group": 2,
            # The two inner norms ignore this.
            "rms_norm_eps": 1e-2,
            "rope_interleave": False,
            "rope_parameters": {**YARN, "rope_theta": 5e4, "mscale": 0.6, "mscale_all_dim": 1.3},
        },
    ),
    "glm4-moe-lite": Recipe("glm4_moe_lite", "bfloat16", LATENT),
    "deepseek-v32": Recipe(
        "deepseek_v32",
        "bfloat16",
        {
            **LATENT,
            **INDEXER,
            "n_group": 4,
            "topk_group": 2,
            "rope_parameters": {**YARN, "rope_theta": 5e4, "mscale": 1.0, "mscale_all_dim": 1.0},
        },
    ),
    "glm5": Recipe(
        "glm_moe_dsa",
        "bfloat16",
        {**LATENT, **INDEXER, "indexer_types": ["full", "shared", "full"]},
    ),
    "deepseek-v4": Recipe("deepseek_v4", "bfloat16", COMPRESSED),
    "deepseek-v4-fused": Recipe(
        "deepseek_v4",
        "float32",
        {
            **COMPRESSED,
            "compress_ratios": [128, 4, 4],
            "compress_rates": {
                "compressed_sparse_attention": 2,
                "heavily_compressed_attention": 32,
            },
            "hc_mult": 3,
            "hc_sinkhorn_iters": 2,
            "hc_eps": 1e-2,
            "num_hash_layers": 2,
            "rms_norm_eps": 1e-2,
        },
        saving={"save_original_format": False},
    ),
}

GATED_DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 14,
    "linear_value_head_dim": 19,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e3, "partial_rotary_factor": 0.25},
}
QWEN3_NEXT = {**GATED_DELTA_NET, **QWEN3_MOE, "shared_expert_intermediate_size": 53}

# These have linear attention.
LINEAR_CASES = {
    "qwen3-next": Recipe("qwen3_next", "bfloat16", QWEN3_NEXT),
    "qwen3.5": Recipe("qwen3_5_text", "bfloat16", {**GATED_DELTA_NET, "linear_conv_kernel_dim": 3}),
    "qwen3.5-moe": Recipe("qwen3_5_moe_text", "bfloat16", QWEN3_NEXT),
    "qwen3.8-flash-next": Recipe(
        "qwen4_exp_text",
        "bfloat16",
        {
            **QWEN3_NEXT,
            "output_gate_type": "sigmoid",
            "hc_count": 3,
            "hc_lowrank": 17,
            "indexer_budget": 28,
            "indexer_compress_ratio": 4,
            "indexer_head_dim": 14,
            "indexer_n_heads": 25,
            "indexer_kv_heads": 1,
            "ple_layer_ids": [1],
            "ple_embed_dim": 60,
            "ngram_size": 3,
            "heads_per_ngram": 3,
            "ngram_vocab_size_base": 100,
            "split_ngram_parts": 4,
        },
    ),
    "glm5.3-flash": Recipe(
        "glm5_next",
        "bfloat16",
        {
            **LATENT,
            **INDEXER,
            "head_dim": 0,
            "qk_rope_head_dim": 0,
            "index_kpool": 4,
            "layer_types": ["linear_attention", "deepseek_sparse_attention", "linear_attention"],
            "mlp_layer_types": ["dense", "sparse", "sparse"],
            "linear_attn_config": {"num_heads": 3, "head_dim": 22, "gate_lower_bound": -0.5},
            "swiglu_limit": 1.5,
        },
        vision={**GLM_VISION, "projection_intermediate_size": 16},
    ),
}
# Under the names of transformers' own modules, with one convolution for queries, keys and values.
LINEAR_CASES["glm5.3-flash-fused"] = replace(
    LINEAR_CASES["glm5.3-flash"], saving={"save_original_format": False}
)

RECIPES = CASES | VARIANT_CASES | DEEPSEEK_CASES | LINEAR_CASES
