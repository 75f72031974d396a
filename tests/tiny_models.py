"""Small random checkpoints that transformers writes, and transformers' own answers for them.

transformers has no DeepSeek V4.1 and no DSpark, so tests/deepseek_v41.py stands in for it there.
"""

import copy
import functools
import json
from pathlib import Path

from tests.tiny_recipes import RECIPES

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


def build(name, folder):
    """Writes the case's checkpoint and tokenizer into `folder`, which it returns as a Path."""
    if name in RECIPES:
        return build_recipe(RECIPES[name], folder)
    from tests import deepseek_v41

    _tokenizer().save_pretrained(folder)
    deepseek_v41.write({**COMMON_SETTINGS, **deepseek_v41.CASES[name]}, Path(folder))
    return Path(folder)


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

    if "dspark_block_size" in json.loads(Path(folder, "config.json").read_text()):
        from tests import deepseek_v41

        return deepseek_v41.load(Path(folder)).run(tokens).logits
    with torch.no_grad():
        model = reference_model(Path(folder).resolve())
        return model(torch.tensor([list(tokens)]), use_cache=False).logits[0]


@functools.lru_cache(maxsize=len(RECIPES))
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
    adds_one = model.config.model_type.startswith(("gemma3", "qwen3_next", "qwen3_5", "qwen4"))
    stored = ("correction_bias", "layer_scalar")
    buffers = [each for each in model.named_buffers() if each[0].endswith(stored)]
    for name, weight in sorted([*model.named_parameters(), *buffers]):
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("bias"):
            weight.data = 0.3 * noise
        elif is_gemma and weight is model.get_decoder().norm.weight:
            # Gains of both signs keep the tied head from predicting its own input.
            weight.data = noise - int(adds_one)
        elif "norm" in name:
            weight.data = (not adds_one or "linear_attn" in name) + 0.25 * noise
        elif is_gemma and name.endswith(("scale", "scalar")):
            weight.data = 1 + 0.25 * noise
        elif name.endswith("A_log"):
            # Some heads forget within a few tokens, and others keep what a whole prompt wrote.
            weight.data = 2 * noise - 3
        elif name.endswith("sinks"):
            weight.data = noise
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
