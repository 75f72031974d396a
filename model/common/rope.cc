// A frequency's rounding error is multiplied by the position, so each step here is rounded to
// float32 where transformers rounds it.
#include "model/common/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "base/arithmetic.h"
#include "model/common/size_limits.h"

namespace conclave::model {
namespace {

constexpr double kTwoPi = 2 * std::numbers::pi;
constexpr Range kBases = {1.001, 1e20};
constexpr Range kFactors = {1e-6, 1e9};
constexpr Range kOptionalFactors = {0, 1e9};

struct RopeSettings {
  const Config& model;
  const Config& parameters;
  int channels;  // how many of a head's are rotated
  double base;
  bool scales_magnitude = true;  // whether YaRN does, through the cosines and sines
  bool scales_scores = false;
  double turned_share = 0;  // of the pairs, if the type may be "proportional"

  double RequiredFactor(std::string_view key) const {
    const std::optional<double> value = parameters.OptionalNumber(key, kFactors);
    if (!value) parameters.Reject(key, "a positive number");
    return value.value_or(1);
  }

  // Zero counts as absent.
  double FactorOr(std::string_view key, double fallback) const {
    const double value = parameters.OptionalNumber(key, kOptionalFactors).value_or(0);
    return value != 0 ? value : fallback;
  }

  std::optional<int> TrainedPositions() const {
    constexpr std::string_view kKey = "original_max_position_embeddings";
    return (model.IsSet(kKey) ? model : parameters).OptionalInteger(kKey, kPositions);
  }

  // The positions that pair `pair` takes to turn one radian.
  float Period(int pair) const {
    const float exponent = static_cast<float>(2 * pair) / static_cast<float>(channels);
    // In double precision, so that every C library rounds to the same float.
    return static_cast<float>(std::pow(double{static_cast<float>(base)}, double{exponent}));
  }
};

void ScaleLinearly(const RopeSettings& settings, Rope& rope) {
  const auto factor = static_cast<float>(settings.RequiredFactor("factor"));
  for (float& frequency : rope.spec.inverse_frequencies) frequency /= factor;
}

void ScaleAsLlama3(const RopeSettings& settings, Rope& rope) {
  const auto factor = static_cast<float>(settings.RequiredFactor("factor"));
  const double low = settings.RequiredFactor("low_freq_factor");
  const double high = settings.RequiredFactor("high_freq_factor");
  if (high < low) settings.parameters.Reject("high_freq_factor", "at least low_freq_factor");
  const double trained = settings.TrainedPositions().value_or(rope.max_positions);

  for (float& frequency : rope.spec.inverse_frequencies) {
    const float wavelength = 1 / frequency * static_cast<float>(kTwoPi);
    if (wavelength > static_cast<float>(trained / low)) {
      frequency /= factor;
    } else if (wavelength >= static_cast<float>(trained / high) && high > low) {
      const float turns = 1 / wavelength * static_cast<float>(trained);
      const float kept = (turns - static_cast<float>(low)) / static_cast<float>(high - low);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
}

double YarnGrowth(double factor, double weight) {
  return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
}

double YarnScale(const RopeSettings& settings, double factor) {
  if (const auto given = settings.parameters.OptionalNumber("attention_factor", kFactors)) {
    return *given;
  }
  // The YaRN authors' key. DeepSeek-R1-0528-Qwen3-8B cancels the growth with it.
  const double correction = settings.FactorOr("attn_factor", 1);
  if (correction != 1) {
    settings.parameters.Warn("attn_factor", "and is applied, though transformers ignores it");
  }
  if (!settings.parameters.IsSet("mscale") || !settings.parameters.IsSet("mscale_all_dim")) {
    return correction * YarnGrowth(factor, 1);
  }
  return correction * YarnGrowth(factor, settings.FactorOr("mscale", 1)) /
         YarnGrowth(factor, settings.FactorOr("mscale_all_dim", 1));
}

void ScaleAsYarn(const RopeSettings& settings, Rope& rope) {
  const int channels = settings.channels;
  const double trained = settings.TrainedPositions().value_or(rope.max_positions);
  const double factor = settings.parameters.IsNull("factor") ? rope.max_positions / trained
                                                             : settings.RequiredFactor("factor");
  const auto pair_that_turns = [&](double turns) {
    return channels * std::log(trained / (turns * kTwoPi)) / (2 * std::log(settings.base));
  };
  double first = pair_that_turns(settings.FactorOr("beta_fast", 32));
  double last = pair_that_turns(settings.FactorOr("beta_slow", 1));
  // transformers takes null for false.
  if (settings.parameters.Flag("truncate", !settings.parameters.IsNull("truncate"))) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, channels - 1.0);
  if (first == last) last += 0.001;

  for (int pair = 0; pair < std::ssize(rope.spec.inverse_frequencies); ++pair) {
    const float ramp =
        (static_cast<float>(pair) - static_cast<float>(first)) / static_cast<float>(last - first);
    const float kept = 1 - std::clamp(ramp, 0.0F, 1.0F);
    const float stretched = 1 / (static_cast<float>(factor) * settings.Period(pair));
    float& frequency = rope.spec.inverse_frequencies[pair];
    frequency = stretched * (1 - kept) + frequency * kept;
  }
  if (settings.scales_magnitude) rope.spec.scale = static_cast<float>(YarnScale(settings, factor));
  if (settings.scales_scores) {
    rope.score_gain = std::pow(YarnGrowth(factor, settings.FactorOr("mscale_all_dim", 0)), 2);
  }
  // People add YaRN to a config to lengthen its context, and leave max_position_embeddings alone.
  if (settings.TrainedPositions()) {
    const auto stretched = static_cast<int>(std::min(trained * factor, kPositions.max));
    rope.max_positions = std::max(rope.max_positions, stretched);
  }
}

Rope ComputeRope(const RopeSettings& settings, RotaryPairing pairing, int max_positions) {
  const Config& parameters = settings.parameters;
  Rope rope = {.spec = {.pairing = pairing}, .max_positions = max_positions};
  for (int pair = 0; pair < DivideRoundingUp(settings.channels, 2); ++pair) {
    rope.spec.inverse_frequencies.push_back(1 / settings.Period(pair));
  }
  const std::string_view type_key = parameters.IsSet("rope_type") ? "rope_type" : "type";
  const std::string type = parameters.Text(type_key).value_or("default");
  if (type == "linear") {
    ScaleLinearly(settings, rope);
  } else if (type == "llama3") {
    ScaleAsLlama3(settings, rope);
  } else if (type == "yarn") {
    ScaleAsYarn(settings, rope);
  } else if (type == "proportional" && settings.turned_share > 0) {
    // The pairs that do not turn keep a frequency of 0.
    std::vector<float>& frequencies = rope.spec.inverse_frequencies;
    const auto turned = static_cast<ptrdiff_t>(settings.turned_share * settings.channels / 2);
    std::fill(frequencies.begin() + turned, frequencies.end(), 0.0F);
    for (float& each : frequencies) each /= static_cast<float>(settings.FactorOr("factor", 1));
  } else if (type != "default") {
    parameters.Refuse(type_key, "default, linear, llama3 or yarn");
  }
  return rope;
}

// A family with a base of its own for sliding layers gives them only settings that name them.
bool IsLocal(const Family& family, std::string_view layer_type) {
  return family.defaults.local_rope_base != 0 && layer_type == kSlidingAttention;
}

// The part of `all` that is about one type of layer.
Config ForLayerType(const Family& family, const Config& all, std::string_view layer_type) {
  const bool is_nested = all.IsSet(kFullAttention) || all.IsSet(kSlidingAttention);
  if (!is_nested && !IsLocal(family, layer_type)) return all;
  if (!all.IsSet(layer_type) && family.defaults.local_rope_base == 0) {
    all.Reject(layer_type, "the settings for this type of layer");
  }
  return all.Section(layer_type);
}

// `holder` is where `partial_rotary_factor` is, if anywhere.
int RotatedChannels(const Family& family, const Config& config, const Config& holder,
                    int head_size) {
  constexpr std::string_view kKey = "partial_rotary_factor";
  const double share = holder.OptionalNumber(kKey, {0, 1}).value_or(family.defaults.rotated_share);
  if (family.has_rotary_dim && config.IsSet("rotary_dim")) {
    const int size = config.Integer("rotary_dim", kHeadSizes, head_size);
    if (share != 1 && static_cast<int>(head_size * share) != size) {
      holder.Reject(kKey, fmt::format("the share of a head that rotary_dim ({}) gives", size));
    }
    return CheckRotarySize(config, "rotary_dim", size, head_size);
  }
  if (share != 1 && !family.may_rotate_part) holder.Refuse(kKey, "1");
  const auto channels = static_cast<int>(head_size * share);
  if (channels < 1) {
    holder.Reject(kKey, fmt::format("at least one of a head's {} channels", head_size));
  }
  return channels;
}

// The sections share the pairs among time, height and width. For text all three are the position.
void CheckSections(const Config& parameters, int pairs) {
  const std::vector<int> sections = parameters.Integers("mrope_section", {0, 1 << 16});
  if (!sections.empty() && std::accumulate(sections.begin(), sections.end(), int64_t{0}) != pairs) {
    parameters.Reject(
        "mrope_section",
        fmt::format("a sum of {}, the pairs that partial_rotary_factor rotates", pairs));
  }
}

// Given a rope_scaling, transformers drops all of rope_parameters, and with it the base that the
// model was trained with.
void WarnIfTransformersDrops(const Config& version_5, const Config& config, std::string_view key,
                             double fallback) {
  const double theirs = config.OptionalNumber(key, kPositive).value_or(fallback);
  if (version_5.OptionalNumber(key, kPositive).value_or(theirs) == theirs) return;
  version_5.Warn(key, fmt::format("and is used, though beside a rope_scaling transformers takes "
                                  "{:.10g}. Move the scaling into rope_parameters",
                                  theirs));
}

}  // namespace

Rope ReadRope(const Family& family, const Config& config, const RopeContext& context) {
  // transformers 5 writes everything in rope_parameters. Version 4 has the base and the share at
  // the top, and the rest in rope_scaling, which people also add to newer configs.
  const Config version_5 =
      ForLayerType(family, config.Section("rope_parameters"), context.layer_type);
  const Config version_4 = ForLayerType(family, config.Section("rope_scaling"), context.layer_type);
  const Config& parameters = version_4.empty() ? version_5 : version_4;
  const auto holder_of = [&](std::string_view key) -> const Config& {
    for (const Config* each : {&parameters, &version_5}) {
      if (each->IsNull(key) || each->OptionalNumber(key, kPositive)) return *each;
    }
    return config;
  };
  const Config& base_holder = holder_of("rope_theta");
  const bool is_local = IsLocal(family, context.layer_type);
  if (family.needs_rope_settings && parameters.empty()) {
    config.Reject("rope_parameters", "this family's RoPE settings");
  }
  const Config& share_holder = holder_of("partial_rotary_factor");
  const bool is_proportional =
      family.has_global_heads && parameters.Text("rope_type") == "proportional";
  const RopeSettings settings = {
      .model = config,
      .parameters = parameters,
      .channels = is_proportional
                      ? context.head_size
                      : RotatedChannels(family, config, share_holder, context.head_size),
      .base = base_holder.Number(
          is_local && &base_holder == &config ? "rope_local_base_freq" : "rope_theta", kBases,
          is_local ? family.defaults.local_rope_base : family.defaults.rope_base),
      .scales_scores = context.scales_scores,
      .turned_share =
          is_proportional ? share_holder.Number("partial_rotary_factor", {1e-3, 1}, 1) : 0};

  // Gemma's reader joins the two, as this one does.
  if (!version_4.empty() && family.defaults.local_rope_base == 0) {
    for (const auto& [key, fallback] :
         {std::pair("rope_theta", family.defaults.rope_base),
          std::pair("partial_rotary_factor", family.defaults.rotated_share)}) {
      if (&holder_of(key) == &version_5) WarnIfTransformersDrops(version_5, config, key, fallback);
    }
  }
  if (family.may_rotate_part) CheckSections(parameters, DivideRoundingUp(settings.channels, 2));
  return ComputeRope(settings, family.pairing, context.max_positions);
}

Rope ReadCompressedRope(const Config& config, const RopeContext& context) {
  const bool compresses = context.layer_type == kCompressorRope;
  const Config all =
      config.Section(config.IsSet("rope_scaling") ? "rope_scaling" : "rope_parameters");
  // Settings that name neither type are the compressor's, but its base is not among them.
  const bool is_nested = all.IsSet(kWindowRope) || all.IsSet(kCompressorRope);
  const Config parameters = is_nested || !compresses ? all.Section(context.layer_type) : all;
  const std::string_view outer_key = compresses ? "compress_rope_theta" : "rope_theta";
  const double outer_base = config.Number(outer_key, kBases, compresses ? 160000 : 10000);
  const double base = is_nested ? parameters.Number("rope_theta", kBases, outer_base) : outer_base;
  if (base != outer_base && config.IsSet(outer_key)) {
    config.Warn(outer_key,
                fmt::format("and is not used: the base under \"{}\" is", context.layer_type));
  }
  if (parameters.OptionalNumber("attention_factor", kFactors).value_or(1) != 1) {
    parameters.Refuse("attention_factor", "1");
  }
  return ComputeRope({config, parameters, context.head_size, base, /*scales_magnitude=*/false},
                     RotaryPairing::kInterleaved, context.max_positions);
}

int ReadMaxPositions(const Family& family, const Config& config) {
  return config.Integer("max_position_embeddings", kPositions, family.defaults.max_positions);
}

int CheckRotarySize(const Config& config, std::string_view key, int size, int most) {
  if (size >= 2 && size <= most && size % 2 == 0) return size;
  config.Reject(key, fmt::format("an even number of rotary channels up to {} (it works out as {})",
                                 most, size));
  return 2;
}

int AddRope(const Rope& rope, ModelBasics& model) {
  model.max_positions = std::max(model.max_positions, rope.max_positions);
  const auto index = std::ranges::find(model.ropes, rope.spec) - model.ropes.begin();
  if (index == std::ssize(model.ropes)) model.ropes.push_back(rope.spec);
  return static_cast<int>(index);
}

}  // namespace conclave::model
