// Runs a test of the latent operations on every device, and plays the worker's part for them.
#pragma once

#include <functional>
#include <vector>

#include "kernels/latent_operations.h"
#include "tests/kernels/attender.h"
#include "tests/kernels/device_fixture.h"

namespace conclave::kernels {

class LatentTest : public DeviceTest {
 public:
  LatentOperations& latent() { return device().latent(); }
  bool IsEmulated() { return device().description().starts_with("Emulated"); }
  // CUDA attends to no float32 rows, and gets float16 ones instead.
  LatentRowFormat Readable(LatentRowFormat format);
  // Small whole numbers, whose products and sums are exact in every encoding, and often tie.
  std::vector<float> RandomIntegers(int count);
};

testing::Message Describe(LatentRowFormat format);

// For each sequence, a row-major table.
template <typename Value = float>
using Tables = std::vector<std::vector<Value>>;

Tables<> RandomTables(LatentTest& test, const std::vector<int>& lengths, int width,
                      float deviation = 1);

// `run` takes a schedule, and must give the same under all. Returns what it gives in a single step.
template <typename Run>
auto ExpectOneAnswer(LatentTest& test, int last_rows, Run run) {
  const auto at_once = run(Schedule{.last_rows = last_rows});
  if (!LatentTest::GetParam().batch_invariant) return at_once;
  int threads = 1;
  for (Schedule schedule : {Schedule{.chunks = {1, 3}, .page_tokens = 1, .padding = 3},
                            Schedule{.chunks = {7, 2, 130}, .page_tokens = 5}}) {
    test.Restart(threads++);
    schedule.last_rows = last_rows;
    EXPECT_TRUE(run(schedule) == at_once) << "chunks " << testing::PrintToString(schedule.chunks);
  }
  return at_once;
}

// Cuts sequences into steps, and pages their caches.
class Stepper {
 public:
  struct Step {
    std::vector<SequenceRows> members;
    SequenceBatch batch;
    int live_rows = 0;
    int rows = 0;
  };

  // A page has schedule.page_tokens rows.
  Stepper(LatentTest& test, std::vector<int> lengths, const Schedule& schedule);

  // What comes before the schedule's last rows.
  const Step& prefixes() const { return prefixes_; }
  const std::vector<Step>& steps() const { return steps_; }
  int SequenceOf(const SequenceRows& member) const { return member.table_offset / longest_; }

  // It is full of NaN. Pages without a row that `keeps` wants are so negative that a read faults.
  using Keeps = std::function<bool(int sequence, int row)>;
  LatentCache MakeCache(LatentRowFormat format, int tokens_per_row, const Keeps& keeps = nullptr);
  // Writes or reads all the rows of a cache. Only attention can show what was stored.
  void Fill(LatentCache cache, const Tables<>& rows);
  Tables<> Read(LatentCache cache);

  // Uploads the step's rows of tables that have a row for each position.
  template <typename Value>
  Value* Gather(const Step& step, const Tables<Value>& tables, size_t width, Value padding) {
    std::vector<Value> rows(step.rows * width, padding);
    for (const SequenceRows& member : step.members) {
      std::copy_n(tables[SequenceOf(member)].begin() + member.first_position * width,
                  member.row_count * width, rows.begin() + member.first_row * width);
    }
    return test_.Upload(rows);
  }

  Rows Gather(const Step& step, const Tables<>& tables, int width) {
    return {Gather(step, tables, width, kNan), step.rows, width};
  }

  // Appends each sequence's rows to its table, and returns the padding.
  template <typename Value>
  std::vector<Value> Collect(const Step& step, const Value* out, size_t width,
                             Tables<Value>& tables) {
    const std::vector<Value> rows = test_.Download(out, step.rows * width);
    tables.resize(lengths_.size());
    for (const SequenceRows& member : step.members) {
      std::vector<Value>& table = tables[SequenceOf(member)];
      const auto first = rows.begin() + member.first_row * width;
      table.insert(table.end(), first, first + member.row_count * width);
    }
    return {rows.begin() + step.live_rows * width, rows.end()};
  }

 private:
  Step MakeStep(const std::vector<int>& begins, const std::vector<int>& ends, int padding);
  // A step that treats each of the cache's rows as a token, as the cache then does too.
  Step AllRows(LatentCache& cache);

  LatentTest& test_;
  const std::vector<int> lengths_;
  const int longest_;
  const int page_rows_;
  int caches_made_ = 0;
  Step prefixes_;
  std::vector<Step> steps_;
};

}  // namespace conclave::kernels
