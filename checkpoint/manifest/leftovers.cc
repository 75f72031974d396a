#include "checkpoint/manifest/leftovers.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "base/word_list.h"

namespace conclave::checkpoint {
namespace {

struct Harmless {
  std::string_view words;
  std::string_view reason;
};

constexpr std::string_view kRotaryReason = "rotary frequencies are computed from config.json";
constexpr std::string_view kOptimizerReason = "it is an optimizer's state";
constexpr std::string_view kObserverReason = "it is a quantizer's statistic";

// By any part of a name.
constexpr auto kHarmlessModules = std::to_array<Harmless>({
    {"rotary_emb, rotary_emb_local", kRotaryReason},
    {"optimizer, optimizer_state", kOptimizerReason},
    {"weight_observer, input_observer, output_observer, activation_post_process", kObserverReason},
});
// By the last part.
constexpr auto kHarmlessEndings = std::to_array<Harmless>({
    {"inv_freq, original_inv_freq, cos_cached, sin_cached, _cos_cached, _sin_cached, freqs_cis",
     kRotaryReason},
    {"position_ids, causal_mask, masked_bias", "positions and masks are computed"},
    {"exp_avg, exp_avg_sq, max_exp_avg_sq, momentum_buffer", kOptimizerReason},
    {"min_val, max_val, min_vals, max_vals, amax, amax_history", kObserverReason},
    {"bias_vl", "it routes only the tokens of images"},
    {"_amax, k_bias, v_bias", "it is left over from ModelOpt's calibration"},
    {"_extra_state, tokens_per_expert, local_tokens_per_expert, total_ops, total_params",
     "it is state left over from training"},
    {"input_scale, input_zero_point, input_global_scale, input_scale_ub, output_scale, "
     "output_zero_point, activation_scale, gate_up_proj_input_scale, down_proj_input_scale, "
     "gate_up_proj_activation_scale, down_proj_activation_scale",
     "activations need no calibration"},
    {"q_scale, k_scale, v_scale, kv_scale, prob_scale, q_zero_point, k_zero_point, v_zero_point",
     "the cache needs no calibration"},
});
constexpr std::string_view kWeightCalibration =
    "weight_scale, weight_zero_point, weight_g_idx, weight_global_scale";

// A head beside the language model's reads the final state, and writes nothing back.
bool IsAnotherHead(std::string_view module) {
  if (IsListed(module, "lm_head, hc_head, shared_head")) return false;
  return IsListed(module, "score, classifier, pooler, qa_outputs") || module.ends_with("_head") ||
         module.ends_with("_heads");
}

std::optional<std::string_view> WhyModuleIsHarmless(std::string_view name) {
  bool is_in_a_layer = false;
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.')) {
    const std::string_view module = name.substr(0, dot);
    name.remove_prefix(dot + 1);
    for (const auto& [modules, reason] : kHarmlessModules) {
      if (IsListed(module, modules)) return reason;
    }
    is_in_a_layer |= module == "layers";
    if (!is_in_a_layer && IsAnotherHead(module)) return "that head takes no part in the logits";
  }
  return std::nullopt;
}

// A tensor that is too long to be a bias is not read.
bool IsZero(const Tensor& tensor, const TensorStore& store) {
  constexpr uint64_t kMaxBytes = 64 << 20;
  if (tensor.bytes > kMaxBytes) return false;
  std::vector<std::byte> bytes(tensor.bytes);
  return store.Read(tensor, {}, bytes).ok() &&
         std::ranges::all_of(bytes, [](std::byte each) { return each == std::byte{0}; });
}

}  // namespace

std::optional<std::string_view> WhyHarmless(const TensorsByName::value_type& leftover,
                                            const TensorsByName& tensors,
                                            const FormatHints& hints) {
  const std::string_view name = leftover.first;
  const std::string_view ending = name.substr(name.rfind('.') + 1);
  for (const auto& [endings, reason] : kHarmlessEndings) {
    if (IsListed(ending, endings)) return reason;
  }
  if (const auto reason = WhyModuleIsHarmless(name)) return reason;
  if (hints.saved_uncompressed && IsListed(ending, kWeightCalibration)) {
    return "the weights were saved without compression";
  }
  // AutoGPTQ gives a bias to layers that have none.
  const std::string module(name.substr(0, name.size() - ending.size()));
  if (ending == "bias" && tensors.contains(module + "qweight")) {
    if (hints.values == nullptr) return "it is taken for GPTQ's bias of zeros";
    if (IsZero(leftover.second, *hints.values)) return "it is all zeros";
  }
  return std::nullopt;
}

std::string_view AdviceOnLeftover(std::string_view name) {
  const auto has = [&](std::string_view part) { return name.find(part) != std::string_view::npos; };
  if (has(".lora_") || has(".ia3_") || has(".modules_to_save.") || has(".original_module.")) {
    return "It belongs to an adapter. Merge the adapter, as PEFT's merge_and_unload does, and save "
           "the model again";
  }
  if (has(".switch_mlp.") || has(".embed_q.") || has(".unembed_out.")) {
    return "MLX's conversion wrote it. Use the checkpoint that was converted";
  }
  return "Check that config.json belongs to these weights";
}

}  // namespace conclave::checkpoint
