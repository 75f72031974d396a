#include "tests/kernels/attender.h"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"
#include "base/cache_rows.h"

namespace conclave::kernels {
namespace {

void Append(const std::vector<float>& from, int first, int count, ptrdiff_t width,
            std::vector<float>& to) {
  to.insert(to.end(), from.begin() + first * width, from.begin() + (first + count) * width);
}

Rows UploadPadded(DeviceTest& test, std::vector<float> values, int width, int padding) {
  values.resize(values.size() + static_cast<size_t>(padding) * width, kNan);
  return test.UploadRows(values, width);
}

}  // namespace

Attender::Attender(DeviceTest& test, const Layer& layer)
    : test_(test),
      layer_(layer),
      attend_([&test](const auto&... arguments) { test.device().Attend(arguments...); }) {
  if (test.device().kind() == "cuda" && layer.encoding == Encoding::kFloat32) {
    layer_.encoding = Encoding::kFloat16;
  }
}

Sequence Attender::RandomSequence(int length) {
  return {length, test_.RandomFloats(length * layer_.query_width()),
          test_.RandomFloats(length * layer_.key_width()),
          test_.RandomFloats(length * layer_.key_width())};
}

std::vector<std::vector<float>> Attender::Run(const std::vector<Sequence>& sequences,
                                              const Schedule& schedule) {
  MakeCache(sequences, schedule.page_tokens);
  positions_.assign(sequences.size(), 0);
  Step prefixes;
  for (int index = 0; index < std::ssize(sequences); ++index) {
    AddRows(sequences[index], index, sequences[index].length - schedule.last_rows, prefixes);
  }
  Store(prefixes, 0);

  std::vector<std::vector<float>> outputs(sequences.size());
  for (size_t turn = 0;; ++turn) {
    Step step;
    for (int index = 0; index < std::ssize(sequences); ++index) {
      AddRows(sequences[index], index, schedule.chunks[(turn + index) % schedule.chunks.size()],
              step);
    }
    if (step.members.empty()) return outputs;
    Attend(std::move(step), schedule.padding, outputs);
  }
}

void Attender::MakeCache(const std::vector<Sequence>& sequences, int page_tokens) {
  const int longest = std::ranges::max_element(sequences, {}, &Sequence::length)->length;
  pages_each_ = DivideRoundingUp(longest, page_tokens);
  page_table_.resize(sequences.size() * pages_each_);
  std::iota(page_table_.begin(), page_table_.end(), 0);
  std::ranges::shuffle(page_table_, test_.random());
  const size_t row_bytes = GroupedRowBytes(layer_.encoding, layer_.kv_heads, layer_.head_size);
  cache_ = {.pages = test_.Allocate(row_bytes * page_table_.size() * page_tokens),
            .encoding = layer_.encoding,
            .page_tokens = page_tokens,
            .kv_heads = layer_.kv_heads,
            .head_size = layer_.head_size};
}

void Attender::AddRows(const Sequence& sequence, int index, int count, Step& step) {
  const int position = positions_[index];
  count = std::min(count, sequence.length - position);
  if (count <= 0) return;
  positions_[index] += count;
  step.members.push_back({step.rows.length, count, position, index * pages_each_});
  step.rows.length += count;
  Append(sequence.queries, position, count, layer_.query_width(), step.rows.queries);
  Append(sequence.keys, position, count, layer_.key_width(), step.rows.keys);
  Append(sequence.values, position, count, layer_.key_width(), step.rows.values);
  // Pages behind the window are gone, and reading one would fault.
  const int expired = layer_.window > 0 ? (position + 1 - layer_.window) / cache_.page_tokens : 0;
  std::fill_n(&page_table_[step.members.back().table_offset], expired, INT32_MAX);
}

SequenceBatch Attender::Store(Step& step, int padding) {
  // The sequences of no rows start now at the first row, now after the last.
  for (int index = 0; index < padding; ++index) {
    step.members.push_back({.first_row = index % 2 * step.rows.length});
  }
  cache_.page_table = test_.Upload(page_table_);
  const SequenceBatch batch{test_.Upload(step.members), static_cast<int>(step.members.size())};
  test_.device().StoreKeysAndValues(
      UploadPadded(test_, step.rows.keys, layer_.key_width(), padding),
      UploadPadded(test_, step.rows.values, layer_.key_width(), padding), batch, cache_);
  return batch;
}

void Attender::Attend(Step step, int padding, std::vector<std::vector<float>>& outputs) {
  const SequenceBatch batch = Store(step, padding);
  const Rows out = test_.AllocateRows(step.rows.length + padding, layer_.query_width());
  attend_(UploadPadded(test_, step.rows.queries, out.width, padding), batch, cache_,
          {layer_.score_scale, layer_.window}, out);
  const std::vector<float> rows = test_.Download(out);
  for (const SequenceRows& member : step.members) {
    Append(rows, member.first_row, member.row_count, out.width,
           outputs[member.table_offset / pages_each_]);
  }
  EXPECT_TRUE(std::ranges::all_of(std::span(rows).subspan(step.rows.queries.size()),
                                  [](float value) { return value == 0; }))
      << "the padding's output is not zero";
}

}  // namespace conclave::kernels
