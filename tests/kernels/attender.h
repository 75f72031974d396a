// Plays the worker's part for one layer of attention: owns the cache and cuts sequences into steps.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "tests/kernels/device_fixture.h"

namespace conclave::kernels {

struct Layer {
  int heads;
  int kv_heads;
  int head_size;
  int window = 0;
  Encoding encoding = Encoding::kFloat32;
  float score_scale = 0.4F;

  int query_width() const { return heads * head_size; }
  int key_width() const { return kv_heads * head_size; }
};

struct Sequence {
  int length;
  std::vector<float> queries;
  std::vector<float> keys;
  std::vector<float> values;
};

struct Schedule {
  // The rows that a sequence has in each step, over and over. Each sequence starts one further on.
  std::vector<int> chunks = {1000};
  int page_tokens = 16;
  // Each step gets so many rows of padding, and as many sequences of no rows.
  int padding = 0;
  // Only so many of a sequence's last rows attend. The others are only stored.
  int last_rows = INT32_MAX;
};

class Attender {
 public:
  using AttendFunction =
      std::function<void(Rows, SequenceBatch, const PagedCache&, AttentionParams, Rows)>;

  // CUDA has no float32 cache, and gets a float16 one instead.
  Attender(DeviceTest& test, const Layer& layer);

  const Layer& layer() const { return layer_; }
  // Takes the place of Device::Attend.
  void AttendWith(AttendFunction attend) { attend_ = std::move(attend); }

  Sequence RandomSequence(int length);

  // Feeds the sequences side by side into a cache full of NaN, and returns the output of each.
  std::vector<std::vector<float>> Run(const std::vector<Sequence>& sequences,
                                      const Schedule& schedule);

 private:
  struct Step {
    Sequence rows{};
    std::vector<SequenceRows> members;
  };

  void MakeCache(const std::vector<Sequence>& sequences, int page_tokens);
  // Takes the next `count` rows of sequence number `index`.
  void AddRows(const Sequence& sequence, int index, int count, Step& step);
  SequenceBatch Store(Step& step, int padding);
  void Attend(Step step, int padding, std::vector<std::vector<float>>& outputs);

  DeviceTest& test_;
  Layer layer_;
  AttendFunction attend_;
  PagedCache cache_;
  std::vector<int32_t> page_table_;
  std::vector<int> positions_;
  int pages_each_ = 0;
};

}  // namespace conclave::kernels
