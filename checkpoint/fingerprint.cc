// Each struct is taken apart by a structured binding, so that a field added to one stops the build
// until it is hashed too.
#include "checkpoint/fingerprint.h"

#include <variant>

#include <fmt/core.h>

#include "base/digest.h"

namespace conclave::checkpoint {
namespace {

template <typename... Values>
void AddValues(Digest& digest, const Values&... values) {
  (digest.Add(fmt::format("{} ", values)), ...);
}

void AddMlp(Digest& digest, const model::DenseMlpSpec& dense) {
  const auto& [width, normalizes_output] = dense;
  AddValues(digest, "dense", width, normalizes_output);
}

void AddMlp(Digest& digest, const model::MoeSpec& moe) {
  const auto& [experts, experts_per_token, width, shared_width, routing, has_router_bias,
               routes_by_token] = moe;
  AddValues(digest, "moe", experts, experts_per_token, width, shared_width, has_router_bias,
            routes_by_token);
  const auto& [score, renormalizes, scale, groups, kept_groups] = routing;
  AddValues(digest, static_cast<int>(score), renormalizes, scale, groups, kept_groups);
}

void AddForm(Digest& digest, const model::ExpansionSpec& expansion) {
  const auto& [key_size, value_size] = expansion;
  AddValues(digest, "expansion", key_size, value_size);
}

void AddForm(Digest& digest, const model::CompressionSpec& compression) {
  const auto& [ratio, indexer, output_groups, output_rank] = compression;
  const auto& [heads, head_size, chosen_entries] = indexer;
  AddValues(digest, "compression", ratio, heads, head_size, chosen_entries, output_groups,
            output_rank);
}

void AddLatent(Digest& digest, const model::LatentSpec& latent) {
  const auto& [query_rank, rotary_size, norm_epsilon, form] = latent;
  AddValues(digest, query_rank, rotary_size, norm_epsilon);
  std::visit([&](const auto& spec) { AddForm(digest, spec); }, form);
}

void AddLayer(Digest& digest, const model::LayerSpec& layer) {
  const auto& [attention, mlp] = layer;
  const auto& [heads, kv_heads, head_size, score_scale, window, rope, normalizes_heads, has_biases,
               has_output_bias, normalizes_output, latent] = attention;
  AddValues(digest, heads, kv_heads, head_size, score_scale, window, rope, normalizes_heads,
            has_biases, has_output_bias, normalizes_output);
  if (latent) AddLatent(digest, *latent);
  std::visit([&](const auto& spec) { AddMlp(digest, spec); }, mlp);
}

void AddFormat(Digest& digest, const MatrixFormat& format) {
  const auto& [encoding, rows, columns, group] = format;
  const auto& [group_rows, group_columns, scale_type, has_zero_points, is_permuted] = group;
  AddValues(digest, EncodingName(encoding), rows, columns, group_rows, group_columns,
            static_cast<int>(scale_type), has_zero_points, is_permuted);
}

}  // namespace

std::string Fingerprint(const model::ModelDescription& model, const Manifest& manifest,
                        std::string_view samples) {
  Digest digest(Digest::Algorithm::kSha256);
  AddValues(digest, samples);
  const auto& [family, vocabulary_size, hidden_size, max_positions, norm_epsilon, norm_offset,
               activation, gate_limit, streams, embedding_scale, residual_scale, logit_scale,
               narrow_type, ropes, layers, prediction_block] = model;
  AddValues(digest, family, vocabulary_size, hidden_size, max_positions, norm_epsilon, norm_offset,
            static_cast<int>(activation), embedding_scale, residual_scale, logit_scale,
            EncodingName(narrow_type), static_cast<int>(prediction_block));
  const auto& [stream_count, iterations, stream_epsilon] = streams;
  AddValues(digest, gate_limit, stream_count, iterations, stream_epsilon);
  for (const auto& [inverse_frequencies, scale, pairing] : ropes) {
    AddValues(digest, "rope", scale, static_cast<int>(pairing));
    for (const float frequency : inverse_frequencies) AddValues(digest, frequency);
  }
  for (const model::LayerSpec& layer : layers) AddLayer(digest, layer);
  for (const auto& [id, matrix] : manifest) {
    AddValues(digest, static_cast<int>(id.role));
    AddFormat(digest, matrix->format());
  }
  return digest.Finish().substr(0, 16);
}

}  // namespace conclave::checkpoint
