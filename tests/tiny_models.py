"""Small random checkpoints that transformers writes, and transformers' own answers for them.

Sizes are odd on purpose: none is a multiple of a vector's width unless the family demands it.
"""

import copy
import functools
from dataclasses import dataclass, field
from pathlib import Path

END_TOKEN = "<|im_end|>"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", END_TOKEN]
TOKENIZER_SIZE = 320
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TRAINING_TEXT = (
    "The experts meet in a small room, and each of them answers the questions that it knows. "
    "A router reads every token and then chooses the three that should hear about it. "
    "What is the capital of France? Hello there, world: 12 + 30 = 42. Très bien, café! 你好，你好。"
)
# How far the logits spread, as a standard deviation.
LOGIT_SPREAD = 2.5

COMMON_SETTINGS = {
    "vocab_size": 331,
    "hidden_size": 90,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 22,
    "intermediate_size": 77,
    "max_position_embeddings": 2048,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": SPECIAL_TOKENS.index(END_TOKEN),
}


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
    # With few heads, many entries would tie at an index score of zero.
    "index_n_heads": 25,
    "index_head_dim": 14,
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


def build(name, folder):
    """Writes the case's checkpoint and tokenizer into `folder`, which it returns as a Path."""
    return build_recipe((CASES | DEEPSEEK_CASES)[name], folder)


def build_recipe(recipe, folder):
    import torch
    from transformers import AutoConfig

    settings = copy.deepcopy({**COMMON_SETTINGS, **recipe.settings})
    if recipe.vision:
        settings = {"text_config": settings, "vision_config": dict(recipe.vision)}
    config = AutoConfig.for_model(recipe.model_type, **settings)
    model = model_class(config).from_config(config)
    _randomize(model)
    model.to(getattr(torch, recipe.dtype)).save_pretrained(folder, **recipe.saving)
    _tokenizer().save_pretrained(folder)
    reference_model.cache_clear()
    return Path(folder)


def model_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return (
        AutoModelForImageTextToText
        if "vision_config" in config.sub_configs
        else AutoModelForCausalLM
    )


def reference_logprobs(folder, tokens):
    """A float32 tensor whose row i holds the log-probabilities of the token after tokens[i]."""
    return reference_logits(folder, tokens).log_softmax(-1)


def reference_logits(folder, tokens):
    import torch

    with torch.no_grad():
        model = reference_model(Path(folder).resolve())
        return model(torch.tensor([list(tokens)]), use_cache=False).logits[0]


@functools.lru_cache(maxsize=len(CASES))
def reference_model(folder):
    import torch
    from transformers import AutoConfig

    return model_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def _randomize(model):
    """Gives every weight enough influence that a mistake with it shows in the logits."""
    import torch

    generator = torch.Generator().manual_seed(20)
    head = model.get_output_embeddings().weight
    head_gain = LOGIT_SPREAD * getattr(model.config, "logits_scaling", 1)
    is_gemma = model.config.model_type.startswith("gemma")
    router_biases = [each for each in model.named_buffers() if each[0].endswith("correction_bias")]
    for name, weight in sorted([*model.named_parameters(), *router_biases]):
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("bias"):
            weight.data = 0.3 * noise
        elif is_gemma and weight is model.get_decoder().norm.weight:
            # Gains of both signs keep the tied head from predicting its own input.
            weight.data = noise - 1
        elif "norm" in name:
            weight.data = (0 if is_gemma else 1) + 0.25 * noise
        elif weight is head:
            weight.data = head_gain * noise / weight.shape[-1] ** 0.5
        elif "embed_tokens" in name:
            weight.data = noise
        else:
            weight.data = noise / weight.shape[-1] ** 0.5
    for name, table in model.named_buffers():
        # Some tokens name an expert twice.
        if name.endswith("tid2eid"):
            table.random_(model.config.n_routed_experts, generator=generator)


def _tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TRAINING_TEXT], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=END_TOKEN, chat_template=CHAT_TEMPLATE
    )
