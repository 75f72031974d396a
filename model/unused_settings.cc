#include "model/unused_settings.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <vector>

#include <fmt/format.h>
#include <re2/re2.h>

#include "base/word_list.h"

namespace conclave::model {
namespace {

struct Harmless {
  std::string_view keys;
  std::string_view value;  // any, when empty
};

constexpr auto kHarmless = std::to_array<Harmless>({
    // For text, time, height and width are all the position.
    {"mrope_section, mrope_interleaved", ""},
    // Only the dynamic form of YaRN asks.
    {"finetuned", ""},
    {"factor, attention_factor, attn_factor, extrapolation_factor, mscale, partial_rotary_factor, "
     "rotary_pct, rope_ratio",
     "1"},
    {"mscale_all_dim", "0"},
    {"rope_type, type", R"("default")"},
    {"position_embedding_type", R"("rope")"},
    {"apply_yarn_scaling", "true"},
    {"use_fope, alibi, use_alibi, use_dynamic_ntk, use_logn_attn, mla_use_nope, "
     "use_mrope, use_sliding_window, use_qk_norm",
     "false"},
    {"nope_layer_interval, shared_expert_intermediate_size", "0"},
});

// What takes no part in the logits of text, or is settled by the tensors.
constexpr auto kBystanders = std::to_array<std::string_view>({
    // Labels, and the notes of tools.
    "architectures|model_type|auto_map|text_config|_.*|.*_version|unsloth_.*|transformers_weights",
    R"(name_or_path|tokenizer_class|reap_pruning|is_llama_config|transformers\.js_config)",
    // Storage and execution.
    "(torch_|expert_)?dtype|(quantization|compression)_config|tie_word_embeddings|.*_bias",
    "use_cache|(cache|attn)_implementation|pretraining_tp|ep_size|use_bfloat16",
    // Training.
    ".*dropout|initializer_range|.*aux_loss.*|seq_aux|router_jitter_noise|gradient_checkpointing",
    // Images and speculation.
    "(vision|image|video|media|mm)_.*|use_unified_vision_chunk|ignore_index|language_model_only",
    "num_nextn_predict_layers|dspark_.*|mtp(_.*)?|use_mtp|num_mtp_modules|.*_for_mtp_iteration",
    "audio_.*|(mamba_ssm|moe_router)_dtype",
    // Generation, and what transformers 4 writes into every nested config.
    ".*_token_(ids?|index)|output_(attentions|hidden_states|scores|router_logits)|return_dict.*",
    "do_sample|temperature|top_[kp]|typical_p|.*_penalty|(max|min)_length|num_beam.*|bad_words_ids",
    "early_stopping|.*no_repeat_ngram_size|num_return_sequences|.*suppress_tokens|id2label|"
    "label2id",
    "remove_invalid_values|is_(encoder_)?decoder|add_cross_attention|tie_encoder_decoder",
    "chunk_size_feed_forward|torchscript|tf_legacy_loss",
});

bool MayChangeLogits(std::string_view key) {
  static const RE2 pattern(fmt::to_string(fmt::join(kBystanders, "|")));
  return !RE2::FullMatch(std::string(key), pattern);
}

bool IsAboutPositions(std::string_view key) {
  const std::string words = fmt::format("_{}_", key);
  return std::ranges::any_of(
      std::array{"_rope_", "_mrope_", "_rotary_", "_yarn_", "_alibi_", "_position_embedding_",
                 "_nope_", "_ntk_", "_logn_", "_llama_4_scaling_"},
      [&](const char* word) { return words.find(word) != std::string::npos; });
}

bool IsHarmless(const Config::Entry& entry, const ModelDescription& model) {
  if (IsListed(entry.key, "rope_interleave, rope_interleaved, rope_traditional")) {
    return std::ranges::all_of(model.ropes, [&](const RopeSpec& rope) {
      return entry.value == (rope.pairing == RotaryPairing::kInterleaved ? "true" : "false");
    });
  }
  return std::ranges::any_of(kHarmless, [&](const Harmless& each) {
    return IsListed(entry.key, each.keys) && (each.value.empty() || each.value == entry.value);
  });
}

// Some keys have an older name too.
bool MeanTheSame(std::string_view key, std::string_view other) {
  return key == other ||
         std::ranges::any_of(
             std::array{"type, rope_type", "rope_local_base_freq, rope_theta"},
             [&](const char* names) { return IsListed(key, names) && IsListed(other, names); });
}

std::vector<Config::Entry> Unused(const std::vector<Config::Entry>& entries,
                                  const ModelDescription& model) {
  std::vector<Config::Entry> unused;
  for (const Config::Entry& entry : entries) {
    const auto is_used_twin = [&](const Config::Entry& other) {
      return other.was_read && other.value == entry.value && MeanTheSame(other.key, entry.key);
    };
    if (!IsHarmless(entry, model) && std::ranges::none_of(entries, is_used_twin)) {
      unused.push_back(entry);
    }
  }
  return unused;
}

// The family's own settings that it reads only when another asks for them, or that follow from
// others.
bool IsDormant(const Family& family, std::string_view key) {
  return (family.window_needs_switch && IsListed(key, "sliding_window, max_window_layers")) ||
         (family.window_rule == WindowRule::kByPattern && key == "sliding_window_pattern") ||
         (family.mlp_rule != MlpRule::kDense && key == "intermediate_size") ||
         (family.mlp_rule == MlpRule::kSharedAndRouted && IsListed(key, "n_group, topk_group")) ||
         (family.qk_norm == QkNorm::kEachHead && key == "use_qk_norm") ||
         (family.indexer != IndexerKind::kNone && key == "layer_types") ||
         (family.linear == LinearKind::kKda && IsListed(key, "full_attn_layers, kda_layers")) ||
         (family.has_global_heads && key == "vocab_size_per_layer_input") ||
         (family.has_sinks && IsListed(key, "experts_per_token, initial_context_length")) ||
         ((family.attention != AttentionKind::kGqa) &&
          IsListed(key, "head_dim, qk_head_dim, num_key_value_heads"));
}

}  // namespace

void WarnOfUnusedRopeKeys(const Config& config, const ModelDescription& model) {
  for (const Config::Entry& entry : Unused(config.Entries(IsAboutPositions), model)) {
    config.Warn(entry,
                "and is not used: this model's RoPE has no such setting, or reads it elsewhere");
  }
}

std::vector<Config::Entry> UnknownSettings(const Family& family, const Config& config,
                                           const ModelDescription& model) {
  std::vector<Config::Entry> unknown = Unused(config.Entries(MayChangeLogits), model);
  std::erase_if(unknown, [&](const Config::Entry& each) { return IsDormant(family, each.key); });
  return unknown;
}

}  // namespace conclave::model
