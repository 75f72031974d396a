// The one interface between the model's layers and the hardware.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "base/matrix_format.h"
#include "kernels/operands.h"

namespace conclave::kernels {

class GateOperations;
class LatentOperations;
class RecurrentOperations;
class SamplingOperations;

// Owns device memory. It must not outlive the device that allocated it.
using DeviceMemory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Allocations and packed sizes are multiples of this.
inline constexpr size_t kDeviceAlignment = 256;

// Both ends are in device memory, or in host memory that the device shares.
struct ByteCopy {
  const std::byte* from = nullptr;
  std::byte* to = nullptr;
  size_t bytes = 0;
};

// Operations are queued in order, and may run at any time up to the next Synchronize. The host
// touches device memory only through Upload and Download. One thread at a time may use a device.
//
// Every operation is batch-invariant: a row's result has the same bits whatever the other rows,
// their number, the thread count, the page size or the split of a sequence into steps. Ties go to
// the lowest index. Any size is allowed, zero rows included. Outputs overlap no input unless the
// operation says so.
class Device {
 public:
  virtual ~Device() = default;

  // "cpu" or "cuda".
  virtual std::string_view kind() const = 0;
  // For people, such as "AVX2, 2 threads".
  virtual std::string_view description() const = 0;

  // Whether the operations take Rows of this type, beside float32 ones and in any mix. Logits,
  // rotary factors, hyper-connections, a compressor's inputs and an indexer's weights are always
  // float32.
  virtual bool TakesActivations(Encoding type) const { return type == Encoding::kFloat32; }

  // ---- Memory

  enum class Usage : uint8_t {
    kFilledAtOnce,  // weights
    kGrowing,       // caches and arenas: where it can, the device commits memory only on first use
  };
  // The contents are unspecified.
  virtual absl::StatusOr<DeviceMemory> Allocate(size_t bytes, Usage usage) = 0;
  // Lets kernels use host memory where it lies, for as long as the result lasts. `host` starts on
  // a page, and overlaps no other that is shared. For a GPU it must be writable, and of no file.
  virtual absl::StatusOr<DeviceMemory> ShareHostMemory(std::span<const std::byte> host) {
    return DeviceMemory(const_cast<std::byte*>(host.data()), [](std::byte* /*start*/) {});
  }

  // `from` may be reused as soon as the call returns.
  virtual void Upload(std::span<const std::byte> from, std::byte* to) = 0;
  // `to` is valid after the next Synchronize, or once a later fence has been awaited.
  virtual void Download(const std::byte* from, std::span<std::byte> to) = 0;
  // Many copies at once, of any alignment. The list lies where their ends may. A GPU gives each one
  // block of threads, so cut what is larger than some 64 KiB.
  virtual void CopyBytes(const ByteCopy* copies, int count) = 0;
  // Waits for everything queued, and reports the first failure among it.
  virtual absl::Status Synchronize() = 0;
  // A fence stands behind all that was queued before it. Await is Synchronize for that work alone,
  // so the device need not run dry. After an error of either, no pending download will arrive.
  using Fence = uint64_t;
  virtual Fence PlaceFence() { return 0; }
  virtual absl::Status Await(Fence /*fence*/) { return Synchronize(); }
  // Follows each layer. A device that works on its own shows a watcher that it has come this far,
  // so that a long step is not taken for a hang.
  virtual void EndLayer() {}

  // Copies a weight, at its stored width, into the layout that this device multiplies fastest.
  // `to` is aligned to kDeviceAlignment and has room for PackedBytes. Plain floats may be packed in
  // bands of a multiple of 256 rows, each straight after the one before.
  virtual size_t PackedBytes(const MatrixFormat& format) const = 0;
  virtual Matrix PackMatrix(const HostMatrix& from, std::byte* to) = 0;

  // ---- Dense layers

  // out[i] = scale * table[tokens[i]].
  virtual void Embed(const Matrix& table, const int32_t* tokens, float scale, Rows out) = 0;
  // out[i] = in[indices[i]].
  virtual void GatherRows(Rows in, const int32_t* indices, Rows out) = 0;
  virtual void RmsNorm(Rows in, Norm norm, Rows out) = 0;
  // out += the norm of `in`.
  virtual void AddRmsNorm(Rows in, Norm norm, Rows out) = 0;
  // Applies each projection to the same input. The span itself is in host memory.
  virtual void Project(Rows in, std::span<const Projection> projections) = 0;
  virtual void ProjectGated(Rows in, const GatedMatrix& weight, Rows out) = 0;

  // ---- Attention

  // RoPE. With n = out.width / 2 and the float32 angle a = positions[row] * inverse_frequencies[j],
  // a row gets scale * cos(a) at j and scale * sin(a) at n + j. A row's position need not be its
  // place in the KV cache.
  virtual void RotaryFactors(const int32_t* positions, const float* inverse_frequencies,
                             float scale, Rows out) = 0;
  // In place, for each head of each row: applies `norm` unless its weight is null, then rotates n
  // pairs by the row's factors. Channels from 2n on are not rotated.
  virtual void NormAndRotate(Rows heads, int head_size, Norm norm, Rows factors,
                             RotaryPairing pairing) = 0;
  virtual void StoreKeysAndValues(Rows keys, Rows values, SequenceBatch batch,
                                  const PagedCache& cache) = 0;
  // A device may do these in one kernel, with the same bits.
  virtual void RotateAndStore(const GqaInputs& in, SequenceBatch batch, const PagedCache& cache);
  // Reads all keys and values from the cache, the step's own included.
  virtual void Attend(Rows queries, SequenceBatch batch, const PagedCache& cache,
                      AttentionParams params, Rows out) = 0;

  // Those of kernels/latent_operations.h.
  virtual LatentOperations& latent() = 0;
  // Those of kernels/recurrent_operations.h.
  virtual RecurrentOperations& recurrent() = 0;
  // Those of kernels/gate_operations.h.
  virtual GateOperations& gates() = 0;

  // ---- Experts

  // Chooses and weighs each row's experts. `bias` has a value for each expert, or is null, as it
  // must be under softmax. Even NaN logits give distinct, valid experts.
  virtual void Route(Rows logits, RoutingRule rule, const float* bias, Routing out) = 0;
  // Sorts the assignments experts[rows, per_row], leaving out those that are kElsewhere.
  virtual void GroupByExpert(const int32_t* experts, int rows, int per_row, ExpertGroups out) = 0;
  // One multiply per expert for all its rows: out[slot] = table[e](in[source_rows[slot]]). The
  // table is in device memory, and its entries for experts without rows are not read. `out.count`
  // is only a capacity; the real counts are in `groups`.
  virtual void ProjectGatedGroups(Rows in, const GatedMatrix* table, ExpertGroups groups,
                                  Rows out) = 0;
  // Likewise, but out[slot] = table[e](in[slot]).
  virtual void ProjectGroups(Rows in, const Matrix* table, ExpertGroups groups, Rows out) = 0;
  // out[row] += scale * (the sum, in routing order, of weights[a] * outputs[slots[a]] over the
  // row's assignments a whose slot is not kElsewhere).
  virtual void CombineExperts(Rows outputs, const int32_t* slots, Routing routing, float scale,
                              Rows out) = 0;

  // ---- Sampling

  // Those of kernels/sampling_operations.h.
  virtual SamplingOperations& sampling() = 0;
};

}  // namespace conclave::kernels
