// The operations that MLA, compressed attention and hyper-connections add to those of
// kernels/device.h, under the same contract: they are queued on the device's stream,
// batch-invariant, and take any size. Rows that belong to no sequence touch no cache, and their
// outputs are finite.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cache_rows.h"
#include "base/layer_math.h"
#include "kernels/operands.h"

namespace conclave::kernels {

// Run (i, j) starts at data[i * outer + j * inner]. A source's stride may be 0.
struct Runs {
  void* data = nullptr;
  int64_t outer = 0;
  int64_t inner = 0;
  Encoding type = Encoding::kFloat32;

  constexpr float* floats() const { return static_cast<float*>(data); }
};

// The part of each head from `first_channel` on.
constexpr Runs HeadsOf(Rows rows, int head_size, int first_channel = 0) {
  return {rows.at(first_channel), rows.width, head_size, rows.type};
}

struct RunCounts {
  int outer = 0;
  int inner = 0;
  int width = 0;  // of each run
};

// What happens to a head whose last channels are the rotary ones.
struct TailRotation {
  int head_size = 0;
  // First an RMS norm over this many leading channels, unless that is 0. Its weight may be null.
  int normed_channels = 0;
  Norm norm;
  RotaryPairing pairing = RotaryPairing::kInterleaved;
  bool is_inverse = false;  // whether it turns by the opposite angle
};

// A step's latents and queries, as they were projected.
struct LatentInputs {
  Rows latents;
  TailRotation latent_rotation;
  Rows queries;
  TailRotation query_rotation;
  Runs query_tails;  // unless its data is null, the queries' rotary channels are taken from here
  Rows factors;

  constexpr int heads() const { return queries.width / query_rotation.head_size; }
};

// A matrix for each head of a row, or for each group of heads.
struct HeadMatrices {
  const Matrix* table = nullptr;
  int heads = 0;
  int inputs = 0;  // of each
  int outputs = 0;
};

// One layer's rows of one kind. Row r stands for the positions from r * tokens_per_row on. It is in
// page page_table[table_offset * pages_per_block + r / page_rows], where table_offset is the
// sequence's. A page takes page_rows * format.bytes() bytes, in a layout of the device's choice,
// and its unwritten rows may hold anything. A row whose page is negative is not kept: it is not
// written, and nothing asks for it.
struct LatentCache {
  std::byte* pages = nullptr;  // null when the layer has no such rows
  const int32_t* page_table = nullptr;
  LatentRowFormat format;
  int page_rows = 0;  // any number
  int tokens_per_row = 1;
  int pages_per_block = 1;
};

// In place of a compressed row.
inline constexpr int32_t kNoEntry = -1;

// One softmax over all that a position p sees: the recent rows in (p - window, p], and the
// compressed rows below (p + 1) / tokens_per_row, or those of them that were selected.
//
// A selection without compressed rows is among the recent ones, which then have no window. Entry j
// stands for the `pool` rows from j * pool on, and the last (p + 1) % pool rows are seen too.
struct LatentAttention {
  LatentCache recent;
  int window = 0;                     // 0 means everything up to p
  LatentCache compressed;             // of the same width and encoding
  const int32_t* selected = nullptr;  // [rows, selected_per_row] from SelectEntries, or null
  int selected_per_row = 0;
  const float* sinks = nullptr;  // for each head, a logit that has no value; or null
  float score_scale = 1;
  int value_width = 0;  // a row's value is this many of its leading channels
  int pool = 1;
  // In place of compressed rows, each row may see so many that are in no cache. They come from
  // EncodeLatents, in the format of the recent ones.
  const std::byte* own = nullptr;  // [rows, own_per_row]
  int own_per_row = 0;

  constexpr bool selects_recent() const {
    return selected != nullptr && compressed.pages == nullptr;
  }
  // How many of the latest rows a position sees, whatever is selected.
  constexpr int RecentRows(int position) const {
    if (selects_recent()) return (position + 1) % pool;
    return window > 0 && window <= position ? window : position + 1;
  }
  // The most that it sees besides.
  constexpr int OtherRows(int position) const {
    if (selected == nullptr && compressed.pages == nullptr) return own_per_row;
    const int visible = (position + 1) / (selects_recent() ? pool : compressed.tokens_per_row);
    return pool * (selected != nullptr && selected_per_row < visible ? selected_per_row : visible);
  }
  constexpr const std::byte* OwnRow(int row, int index) const {
    return own + (static_cast<size_t>(row) * own_per_row + index) * recent.format.bytes();
  }
};

// MLA between its input and output projections. The inputs and `working` are overwritten.
struct MlaAttention {
  LatentInputs inputs;  // with no query_tails
  LatentCache cache;
  HeadMatrices to_latent;
  HeadMatrices from_latent;
  float score_scale = 1;
  Rows working;  // working_width() for each row
  Chunks chunks;
  // As in LatentAttention, for sparse attention.
  const int32_t* selected = nullptr;
  int selected_per_row = 0;
  int pool = 1;

  constexpr int query_size() const { return inputs.query_rotation.head_size; }
  constexpr int row_size() const { return inputs.latents.width; }
  constexpr int working_width() const {
    return to_latent.heads * (row_size() + from_latent.inputs);
  }
  constexpr Rows absorbed() const {
    return {working.data, working.count, to_latent.heads * row_size(), working.type};
  }
  constexpr Rows attended() const {
    return {absorbed().slice(working.count, 0).data, working.count,
            from_latent.heads * from_latent.inputs, working.type};
  }
  constexpr LatentAttention over_latents() const {
    return {.recent = cache,
            .selected = selected,
            .selected_per_row = selected_per_row,
            .score_scale = score_scale,
            .value_width = from_latent.inputs,
            .pool = pool};
  }
};

// Makes row j of `entries` by pooling the r = entries.tokens_per_row tokens from j * r on. For a
// softmax, a token's gate is first increased by position_bias[position % r], if there is one. The
// result is normed, if the norm has a weight, and rotated for position j * r.
//
// Values and gates may be twice as wide as an entry. The r tokens before then take part too, with
// their first halves, and the entry's own tokens with their second halves.
struct Compressor {
  LatentCache entries;
  // The values and gates of earlier steps, in float32, as StoreLatents wrote them. Only a softmax
  // reads gates, and Pooling::kLast reads no past.
  LatentCache past_values;
  LatentCache past_gates;
  const float* position_bias = nullptr;  // [r, width of the gates]
  Norm norm;
  const float* inverse_frequencies = nullptr;
  int rotary_pairs = 0;
  Pooling pooling = Pooling::kSoftmax;
  // The rotary channels are an entry's last, in interleaved pairs, or else its first, in halves.
  bool rotates_start = false;
  // Unless its data is null, the row of an entry's last token gets the entry before its rotation,
  // and the other rows zeros.
  Rows unrotated;
};

// The indexer's score of compressed row j is the sum over the heads h of
// weights[h] * max(0, query h . key j).
struct EntrySearch {
  Rows queries;  // [rows, heads * keys.format.width]
  Rows weights;  // [rows, heads]; with null data, all are 1
  LatentCache keys;
  int count = 0;

  // A search may have two levels. The first ranks blocks of so many rows, a power of two up to 32,
  // by their best scores. The block of the newest row always comes first.
  int block_rows = 1;
  bool ranks_blocks = false;
  // The second is given that result, and looks only inside those blocks.
  const int32_t* candidates = nullptr;  // [rows, candidates_per_row]
  int candidates_per_row = 0;

  constexpr int heads() const { return queries.width / keys.format.width; }
  // How many results there are to choose from, for a row that sees `visible` compressed rows.
  constexpr int Choices(int visible) const {
    return ranks_blocks ? DivideRoundingUp(visible, block_rows) : Items(visible);
  }
  // The compressed rows that are looked at: how many, and which is the one with this number.
  constexpr int Items(int visible) const {
    if (candidates == nullptr) return visible;
    const int dropped = DivideRoundingUp(visible, block_rows) - candidates_per_row;
    return dropped > 0 ? visible - dropped * block_rows : visible;
  }
  constexpr int EntryOf(int row, int item) const {
    if (candidates == nullptr) return item;
    const int block = candidates[ptrdiff_t{row} * candidates_per_row + item / block_rows];
    return block * block_rows + item % block_rows;
  }
};

// A hyper-connection reads a sublayer's input from several residual streams and says how its output
// returns to them. With x the row's streams end to end and n their number,
// u = projection (x / sqrt(mean(x^2) + norm_epsilon)), all in float32, and
//   pre[i]    = sigmoid(scales[0] u[i] + bases[i]) + epsilon
//   post[i]   = 2 sigmoid(scales[1] u[n + i] + bases[n + i])
//   mix[i][j] = scales[2] u[2n + ni + j] + bases[2n + ni + j].
// Then each row of mix becomes its softmax plus epsilon, and mix is divided by its column sums, its
// row sums, its column sums and so on, each plus epsilon, until the columns have had `iterations`
// turns. The connection before the output head has only the n values of pre.
struct HyperConnection {
  const float* projection = nullptr;
  const float* bases = nullptr;
  const float* scales = nullptr;
  int streams = 0;
  int iterations = 0;
  float epsilon = 0;
  float norm_epsilon = 0;
  // If not null, the streams are read with the weights that are here, and pre then takes their
  // place, for the next connection.
  float* lagging = nullptr;  // [rows, n]
};

inline constexpr int kMaxStreams = 8;

class LatentOperations {
 public:
  virtual ~LatentOperations() = default;

  virtual void CopyRuns(Runs from, RunCounts counts, Runs to) = 0;
  // Takes the first channels of each head of `in` to the first of that head in `out`. Further
  // channels are left as they are.
  virtual void ProjectHeads(Rows in, const HeadMatrices& matrices, Rows out) = 0;

  // In place, for each head of each row. `factors` come from Device::RotaryFactors, and their width
  // is the number of rotary channels.
  virtual void NormAndRotateTail(Rows heads, TailRotation rotation, Rows factors) = 0;
  // For a cache that has a row for each token.
  virtual void StoreLatents(Rows rows, SequenceBatch batch, const LatentCache& cache) = 0;
  // Likewise, but into `out`, end to end.
  virtual void EncodeLatents(Rows rows, LatentRowFormat format, std::byte* out) = 0;
  // A device may do these in one kernel, with the same bits.
  virtual void RotateAndStoreLatents(const LatentInputs& in, SequenceBatch batch,
                                     const LatentCache& cache);
  // `queries` is [rows, heads * format.width] and `out` [rows, heads * value_width]. All rows are
  // read from the caches, the step's own included.
  virtual void AttendToLatents(Rows queries, SequenceBatch batch, const LatentAttention& attention,
                               Rows out) = 0;
  // Rotates, stores and attends; `out` is [rows, heads * from_latent.outputs]. It is defined by the
  // absorbed form, which takes the queries to the latent and never expands keys or values.
  virtual void AttendMla(const MlaAttention& mla, SequenceBatch batch, Rows out);

  // Writes the entries whose last token is in this step. The step's own tokens are read from
  // `values` and `gates`, so the past needs pages only for what a later step will read.
  virtual void Compress(Rows values, Rows gates, SequenceBatch batch,
                        const Compressor& compressor) = 0;
  // Fills out[rows, search.count] with the visible rows, or blocks, of greatest index score, in
  // ascending order, and then kNoEntry. Even NaN index scores give distinct, visible rows.
  virtual void SelectEntries(const EntrySearch& search, SequenceBatch batch, int32_t* out) = 0;

  // out = the sum of pre[i] * stream i. Unless `returns.data` is null, as for the output head, its
  // rows get post and then mix: n + n * n values.
  virtual void ReadStreams(Rows streams, const HyperConnection& connection, Rows returns,
                           Rows out) = 0;
  // out = the sum of weights[row][i] * stream i, or without weights their mean.
  virtual void SumStreams(Rows streams, const float* weights, Rows out) = 0;
  // In place, stream j = post[j] * in + the sum of mix[i][j] * stream i.
  virtual void WriteStreams(Rows in, Rows returns, Rows streams) = 0;
};

}  // namespace conclave::kernels
