// What a sublayer declares: its tensors, and what it keeps in the KV cache. The manifest, the
// loader and the memory plan walk these, and know no sublayer.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "base/cache_rows.h"

namespace conclave::model {

// What checkpoints call a weight within its layer, with the original spelling first. They name a
// matrix's or a norm's module, and any other weight's tensor. Those that are not needed are empty.
using Spellings = std::array<std::string_view, 3>;

// One way to name an MLP's projections: `prefix`, then an expert's number and a dot if it has one,
// then the projection. When fused, `gate` has gate's rows and then up's, and experts are stacked.
struct MlpNames {
  std::string_view prefix;
  std::string_view gate;
  std::string_view up;  // empty when fused
  std::string_view down;
  bool alternates = false;  // whether fused rows are gate and up in turn instead

  bool is_fused() const { return up.empty(); }
};

// The roles that code outside a sublayer knows.
inline constexpr const char* kEmbedding = "embedding";
inline constexpr const char* kHead = "head";
inline constexpr const char* kGate = "gate";
inline constexpr const char* kUp = "up";
inline constexpr const char* kDown = "down";
// Not a tensor: the loader works it out from the tokenizer. See ModelBasics::engram_ids.
inline constexpr const char* kEngramIds = "engram_ids";
inline constexpr std::array kMlpRoles = {kGate, kUp, kDown};

// Names a weight whatever the checkpoint calls it. Without an expert, kMlpRoles are a dense
// layer's MLP, or an MoE layer's shared experts.
struct WeightId {
  static constexpr int kNone = -1;

  std::string role;  // as it was declared; no two in a layer are the same
  int layer = kNone;
  int expert = kNone;

  bool operator==(const WeightId&) const = default;
  bool operator<(const WeightId& other) const {
    return std::tie(layer, expert, role) < std::tie(other.layer, other.expert, other.role);
  }
};

// All but the first two are read with Checkpoint::ReadVector, row after row.
enum class TensorKind : uint8_t {
  kMatrix,
  kHostTable,  // an embedding that stays in host memory; see Checkpoint::MapTable
  kNorm,
  kValues,
  kTaps,  // of a convolution: [channels, 1, taps], which is loaded as [taps, channels]
  kExpertNumbers,
  kIntegers,  // of 64 bits, each read as the bits of two floats
};

// `count` runs of `length` rows, which start `stride` apart from row `first` on.
struct RowRuns {
  int count = 0;
  int first = 0;
  int length = 0;
  int stride = 0;
};

// A table of matrices, such as one for each head, that the loader cuts out of a stored one.
struct Cut {
  std::string role;
  RowRuns runs;
  bool transposed = false;
  // If there are any, the cut is instead one matrix of these rows, in this order.
  std::vector<RowRuns> joined;

  static Cut Joining(std::string role, std::vector<RowRuns> runs) {
    return {.role = std::move(role), .joined = std::move(runs)};
  }
};

// One of several equal runs of a tensor's rows.
struct FusedPlace {
  std::string_view name;
  int sections = 1;
  int section = 0;
};

struct TensorSpec {
  std::string role;
  TensorKind kind = TensorKind::kMatrix;
  int rows = 0;  // 0 for a tensor of one dimension
  int columns = 0;
  std::vector<std::string> names;
  std::string_view part;  // of the model, for people, such as "attention"
  // Quantizers leave some matrices alone without listing them.
  bool is_usually_quantized = false;
  std::vector<Cut> cuts;  // if there are any, they are loaded in its place
  bool is_bare = false;   // whether a matrix's name is that of its tensor, with no ".weight"
  std::vector<int64_t> required;  // what the config says that kIntegers are, if it does
  FusedPlace fused;               // where else kTaps may lie

  bool is_matrix() const { return kind == TensorKind::kMatrix || kind == TensorKind::kHostTable; }
};

// Values that follow from the settings, which a sublayer takes like a weight.
struct Constant {
  std::string role;
  std::vector<std::byte> bytes;
};

// Gate, up and down. Checkpoints fuse and stack these in several ways, so they are declared as one.
struct MlpTensors {
  int width = 0;
  int experts = 0;                  // 0 for one that every token passes through
  std::span<const MlpNames> names;  // the tensors choose among them; the first is the original
  std::string_view part;
};

// Each call returns what it added, which is valid until the next.
struct TensorList {
  TensorSpec& Matrix(std::string role, int rows, int columns, const Spellings& names);
  // One that quantizers usually leave alone.
  TensorSpec& FloatMatrix(std::string role, int rows, int columns, const Spellings& names);
  TensorSpec& Norm(std::string role, int size, const Spellings& names);
  TensorSpec& Vector(std::string role, int size, const Spellings& names);
  TensorSpec& Add(std::string role, TensorKind kind, int rows, int columns, const Spellings& names);
  template <typename Value>
  void AddConstant(std::string role, const std::vector<Value>& values) {
    const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
    constants.push_back({std::move(role), {bytes.begin(), bytes.end()}});
  }

  std::string_view part;  // for the tensors that follow
  std::vector<TensorSpec> tensors;
  std::vector<MlpTensors> mlps;
  std::vector<Constant> constants;
};

// One kind of row that a sublayer keeps in the KV cache.
struct StoreSpec {
  std::string role;
  size_t row_bytes = 0;
  LatentRowFormat format;  // only for the stores that kernels::LatentOperations reads
  int tokens_per_row = 1;
  int window = 0;  // how many of the latest tokens are kept; 0 keeps all
  // Unless this is 0, the rows are only carried from one step to the next, as a compressor's inputs
  // are, and the window moves by runs of so many tokens.
  int run = 0;
  bool is_state = false;  // whether a row sums up all tokens so far, and is written at a run's end

  // Float32 rows of that kind.
  static StoreSpec Carried(std::string role, int width, int window, int run) {
    const LatentRowFormat row = {Encoding::kFloat32, width};
    return {.role = std::move(role),
            .row_bytes = row.bytes(),
            .format = row,
            .window = window,
            .run = run};
  }
};

}  // namespace conclave::model
