#include "frontend/http/unimplemented_fields.h"

#include <span>
#include <string_view>

#include <fmt/core.h>

namespace conclave::frontend {
namespace {

struct UnimplementedField {
  std::string_view name;
  std::string_view harmless = "";  // the values that ask for nothing, as JSON
};

constexpr UnimplementedField kInRequest[] = {
    // OpenAI's
    {"audio"},
    {"best_of", "1"},
    {"function_call", R"("none")"},
    {"functions", "[]"},
    {"instructions", R"("")"},
    {"modalities", R"(["text"])"},
    {"suffix", R"("")"},
    {"verbosity", R"("medium")"},
    {"web_search_options"},
    // vLLM's
    {"chat_template"},
    {"ec_transfer_params", "{}"},
    {"guided_whitespace_pattern"},
    {"kv_transfer_params", "{}"},
    {"length_penalty", "1"},
    {"logits_processors", "[]"},
    {"logprob_token_ids", "[]"},
    {"prompt_embeds"},
    {"repetition_detection"},
    {"return_prompt_text", "false"},
    {"return_token_offsets", "false"},
    {"return_weight_versions", "false"},
    {"truncation_side", R"("left")"},
    {"use_beam_search", "false"},
    {"vllm_xargs", "{}"},
    {"watermarking", "false"},
    // SGLang's
    {"custom_logit_processor"},
    {"custom_params", "{}"},
    {"image_data", "[]"},
    {"input_ids"},
    {"lora_path"},
    {"no_stop_trim", "false"},
    {"return_hidden_states", "false"},
    {"return_meta_info", "false"},
    {"return_prompt_token_ids", "false"},
    {"return_routed_experts", "false"},
    {"return_sampling_mask", "false"},
    {"sampling_params", "{}"},
    {"separate_reasoning", "true"},
    {"session_params"},
    {"stop_regex", "[]"},
    {"stream_reasoning", "true"},
    {"task"},
    {"watermark", "false"},
    // llama.cpp's and Ollama's
    {"adaptive_target", "-1"},
    {"dry_multiplier", "0"},
    {"dynatemp_range", "0"},
    {"format", R"("")"},
    {"grammar", R"("")"},
    {"images", "[]"},
    {"lora", "[]"},
    {"mirostat", "0"},
    {"mirostat_mode", "0"},
    {"n_probs", "0"},
    {"reasoning_format", R"("auto", "deepseek")"},
    {"repeat_last_n", "-1"},
    {"samplers", "[]"},
    {"system", R"("")"},
    {"tfs_z", "1"},
    {"top_n_sigma", "0, -1"},
    {"typical_p", "1"},
    {"xtc_probability", "0"},
    // Those of transformers, and of hosted services
    {"adapter_id"},
    {"chat_template_args", "{}"},
    {"epsilon_cutoff", "0"},
    {"eta_cutoff", "0"},
    {"extra_body", "{}"},
    {"no_repeat_ngram_size", "0"},
    {"num_beams", "1"},
    {"nvext", "{}"},
    {"penalty_alpha", "0"},
    {"safe_prompt", "false"},
    {"top_a", "0"},
};

constexpr UnimplementedField kInMessage[] = {
    {"audio"},           {"images", "[]"},          {"partial", "false"},
    {"prefix", "false"}, {"response_format", "{}"}, {"task"},
    {"tools", "[]"},     {"wo_eos", "false"},
};

void Refuse(const JsonField& object, std::span<const UnimplementedField> fields,
            std::string_view except = {}) {
  for (const auto& [name, harmless] : fields) {
    const JsonField field = object[name];
    if (!field.given() || name == except || field.IsAbsentOrAmong(fmt::format("[{}]", harmless)))
      continue;
    field.Refuse(harmless.empty() ? "is not supported"
                                  : fmt::format("is not supported, except as {}", harmless));
  }
}

}  // namespace

void RefuseUnimplemented(const JsonField& body, std::string_view except) {
  Refuse(body, kInRequest, except);
}

void RefuseUnimplementedInMessage(const JsonField& message) { Refuse(message, kInMessage); }

}  // namespace conclave::frontend
