#include "model/sublayers/ngram_embedding.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <string>

#include <fmt/core.h>

#include "base/arithmetic.h"
#include "model/common/layer_lists.h"
#include "model/common/size_limits.h"
#include "model/sublayers/ngram_hashes.h"

namespace conclave::model {
namespace {

using LayerNgrams = std::vector<std::optional<NgramEmbeddingSpec>>;

constexpr Range kTableRows = {2, std::numeric_limits<int>::max()};
constexpr Range kNgramHeads = {1, 64};
// Finding their primes takes a while.
constexpr size_t kMostNgramLayers = 16;

Range TokensOf(const ModelBasics& model) { return {0, model.vocabulary_size - 1.0}; }

std::vector<int> ReadNgramLayers(const Config& config, std::string_view key, int layers,
                                 int first) {
  std::vector<int> numbers = ReadLayerNumbers(config, key, layers, first);
  if (numbers.size() <= kMostNgramLayers) return numbers;
  config.Refuse(key, fmt::format("at most {} layers", kMostNgramLayers));
  return {};
}

// Each head takes the next prime, across layers too. Returns their sum.
int64_t TakePrimes(int64_t& least, NgramEmbeddingSpec& spec) {
  spec.primes.resize(static_cast<size_t>(spec.longest - 1) * spec.heads);
  for (int64_t& prime : spec.primes) {
    prime = LeastPrimeFrom(least);
    least = prime + 1;
  }
  return std::accumulate(spec.primes.begin(), spec.primes.end(), int64_t{0});
}

void ReadEngram(const Config& config, ModelBasics& model, LayerNgrams& specs) {
  const std::vector<int> layers =
      ReadNgramLayers(config, "engram_layer_ids", static_cast<int>(specs.size()), 0);
  if (layers.empty()) return;
  const std::vector<int> rows = config.Integers("engram_num_embeddings", kTableRows);
  if (rows.size() != layers.size()) {
    return config.Reject("engram_num_embeddings", "a size for each of engram_layer_ids");
  }
  model.engram_ids = config.Integer("engram_compressed_vocab_size", kVocabularySizes, 99092);
  NgramEmbeddingSpec spec = {
      .kind = NgramKind::kEngram,
      .longest = config.Integer("engram_max_ngram_size", kNgramLengths, 4),
      .heads = config.Integer("engram_n_heads", kNgramHeads, 8),
      .row_size = config.Integer("engram_head_dim", kHeadSizes, 256),
      .padding_token = config.Integer("engram_pad_token_id", TokensOf(model),
                                      std::min(2, model.vocabulary_size - 1))};
  int64_t least = config.Integer("engram_vocab_size", kTableRows, 16'000'000);
  for (size_t index = 0; index < layers.size(); ++index) {
    spec.table_rows = rows[index];
    if (const int64_t needed = TakePrimes(least, spec); needed > spec.table_rows) {
      return config.Reject("engram_num_embeddings",
                           fmt::format("at least {} rows for layer {}", needed, layers[index]));
    }
    spec.multipliers = EngramMultipliers(layers[index], model.engram_ids, spec.longest);
    specs[layers[index]] = spec;
  }
}

void ReadPerLayerEmbeddings(const Config& config, const ModelBasics& model, LayerNgrams& specs) {
  const std::vector<int> layers =
      ReadNgramLayers(config, "ple_layer_ids", static_cast<int>(specs.size()), 1);
  if (layers.empty()) return;
  const std::vector<int> ends = config.Integers("eos_token_id", TokensOf(model));
  if (ends.empty()) return config.Reject("eos_token_id", "the token at which n-grams restart");
  NgramEmbeddingSpec spec = {.kind = NgramKind::kPerLayerEmbedding,
                             .longest = config.Integer("ngram_size", kNgramLengths, 3),
                             .heads = config.Integer("heads_per_ngram", kNgramHeads, 8),
                             .padding_token = ends.front(),
                             .parts = config.Integer("split_ngram_parts", {1, 4096}, 512),
                             .taps = config.Integer("ple_conv_kernel_size", kTaps, 4)};
  const int all_heads = (spec.longest - 1) * spec.heads;
  const int width = config.OptionalInteger("ple_embed_dim", kWidths).value_or(model.hidden_size);
  if (width % all_heads != 0) {
    return config.Reject("ple_embed_dim", fmt::format("a multiple of the {} heads", all_heads));
  }
  spec.row_size = width / all_heads;
  constexpr std::string_view kBase = "ngram_vocab_size_base";
  int64_t least = config.Integer(kBase, kTableRows, 20'000'000);
  const int64_t multiple = config.Integer("make_ngram_vocab_size_divisible_by", kWidths, 128);
  for (const int layer : layers) {
    const int64_t rows = RoundUp(TakePrimes(least, spec), multiple);
    if (static_cast<double>(rows) > kTableRows.max) {
      return config.Refuse(kBase, fmt::format("a table of at most {:.0f} rows", kTableRows.max));
    }
    spec.table_rows = static_cast<int>(rows);
    specs[layer] = spec;
  }
}

std::vector<int64_t> OffsetsOf(const std::vector<int64_t>& primes) {
  std::vector<int64_t> offsets(primes.size());
  std::exclusive_scan(primes.begin(), primes.end(), offsets.begin(), int64_t{0});
  return offsets;
}

void DeclareEngram(const NgramEmbeddingSpec& spec, const ModelBasics& model, TensorList& list) {
  const int hidden = model.hidden_size;
  const int keys = spec.stream_values;
  list.Add("ngram_table_0", TensorKind::kHostTable, spec.table_rows, spec.row_size,
           {"engram.embed"})
      .is_usually_quantized = true;
  list.AddConstant("ngram_multipliers", spec.multipliers);
  list.AddConstant("ngram_primes", spec.primes);
  list.AddConstant("ngram_offsets", OffsetsOf(spec.primes));
  list.Matrix("ngram_keys_and_value", keys + hidden, spec.embedding_size(), {"engram.wkv"}).cuts = {
      Cut::Joining("ngram_keys", {{1, 0, keys}}), Cut::Joining("ngram_value", {{1, keys, hidden}})};
  const int streams = model.streams.count;
  list.Add("ngram_stream_weights", TensorKind::kValues, streams, hidden, {"engram.q_weight"});
  list.Add("ngram_key_weights", TensorKind::kValues, streams, hidden, {"engram.k_weight"});
}

void DeclarePerLayerEmbedding(const NgramEmbeddingSpec& spec, int hidden, TensorList& list) {
  const int part_rows = static_cast<int>(DivideRoundingUp<int64_t>(spec.table_rows, spec.parts));
  for (int part = 0; int64_t{part} * part_rows < spec.table_rows; ++part) {
    list.Add(fmt::format("ngram_table_{}", part), TensorKind::kHostTable,
             std::min(part_rows, spec.table_rows - part * part_rows), spec.row_size,
             {fmt::format("ple.ple_embedding.ngram_embedding.shard_{}", part)});
  }
  const auto integers = [&](const char* role, size_t count, const char* name) -> TensorSpec& {
    return list.Add(role, TensorKind::kIntegers, 0, static_cast<int>(count),
                    {fmt::format("ple.ple_embedding.{}", name)});
  };
  integers("ngram_multipliers", spec.longest, "layer_multipliers");
  integers("ngram_primes", spec.primes.size(), "ngram_heads_vocab_sizes").required = spec.primes;
  integers("ngram_offsets", spec.primes.size(), "ngram_heads_offsets").required =
      OffsetsOf(spec.primes);
  const int keys = spec.stream_values;
  list.FloatMatrix("ngram_keys", keys, spec.embedding_size(), {"ple.key_proj"});
  list.FloatMatrix("ngram_value", hidden, spec.embedding_size(), {"ple.value_proj"});
  list.Norm("ngram_stream_weights", keys, {"ple.norm_query"});
  list.Norm("ngram_key_weights", keys, {"ple.norm_key"});
  list.Norm("ngram_norm", keys, {"ple.norm_conv"});
  list.Add("ngram_taps", TensorKind::kTaps, keys, spec.taps, {"ple.conv1d.weight"});
}

}  // namespace

LayerNgrams NgramEmbeddingSpec::Read(const Family& family, const Config& config, int layers,
                                     ModelBasics& model) {
  LayerNgrams specs(layers);
  if (family.ngrams == NgramKind::kEngram) ReadEngram(config, model, specs);
  if (family.ngrams == NgramKind::kPerLayerEmbedding) ReadPerLayerEmbeddings(config, model, specs);
  for (std::optional<NgramEmbeddingSpec>& spec : specs) {
    if (spec) spec->stream_values = model.streams.count * model.hidden_size;
  }
  return specs;
}

void NgramEmbeddingSpec::Declare(const ModelBasics& model, TensorList& list) const {
  kind == NgramKind::kEngram ? DeclareEngram(*this, model, list)
                             : DeclarePerLayerEmbedding(*this, model.hidden_size, list);
}

void NgramEmbeddingSpec::AddStores(std::vector<StoreSpec>& stores) const {
  stores.push_back(StoreSpec::Carried("ngram_tokens", 1, longest, 1));
  if (taps > 0) {
    stores.push_back(
        StoreSpec::Carried("ngram_values", stream_values, (taps - 1) * longest + 1, 1));
  }
}

}  // namespace conclave::model
