#include "tests/kernels/latent_fixture.h"

#include <algorithm>

namespace conclave::kernels {
namespace {

INSTANTIATE_TEST_SUITE_P(, LatentTest, testing::ValuesIn(DevicesUnderTest()),
                         testing::PrintToStringParamName());

}  // namespace

LatentRowFormat LatentTest::Readable(LatentRowFormat format) {
  if (device().kind() == "cuda" && format.encoding == Encoding::kFloat32) {
    format.encoding = Encoding::kFloat16;
  }
  return format;
}

std::vector<float> LatentTest::RandomIntegers(int count) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random()() % 5) - 2;
  return values;
}

testing::Message Describe(LatentRowFormat format) {
  return testing::Message() << EncodingName(format.encoding) << " rows of " << format.width;
}

Tables<> RandomTables(LatentTest& test, const std::vector<int>& lengths, int width,
                      float deviation) {
  Tables<> tables;
  for (const int length : lengths) tables.push_back(test.RandomFloats(length * width, deviation));
  return tables;
}

Stepper::Stepper(LatentTest& test, std::vector<int> lengths, const Schedule& schedule)
    : test_(test),
      lengths_(std::move(lengths)),
      longest_(std::ranges::max(lengths_)),
      page_rows_(schedule.page_tokens) {
  std::vector<int> ends;
  for (const int length : lengths_) ends.push_back(std::max(0, length - schedule.last_rows));
  prefixes_ = MakeStep(std::vector<int>(ends.size()), ends, 0);
  for (size_t turn = 0; ends != lengths_; ++turn) {
    const std::vector<int> begins = ends;
    for (size_t index = 0; index < ends.size(); ++index) {
      const int chunk = schedule.chunks[(turn + index) % schedule.chunks.size()];
      ends[index] = std::min(begins[index] + chunk, lengths_[index]);
    }
    steps_.push_back(MakeStep(begins, ends, schedule.padding));
  }
}

Stepper::Step Stepper::MakeStep(const std::vector<int>& begins, const std::vector<int>& ends,
                                int padding) {
  Step step;
  for (int index = 0; index < std::ssize(ends); ++index) {
    const int count = ends[index] - begins[index];
    if (count > 0) step.members.push_back({step.live_rows, count, begins[index], index * longest_});
    step.live_rows += count;
  }
  // The sequences of no rows start now at the first row, now after the last.
  for (int index = 0; index < padding; ++index) {
    step.members.push_back({.first_row = index % 2 * step.live_rows});
  }
  step.batch = {test_.Upload(step.members), static_cast<int>(step.members.size())};
  step.rows = step.live_rows + padding;
  return step;
}

LatentCache Stepper::MakeCache(LatentRowFormat format, int tokens_per_row, const Keeps& keeps) {
  const int pages_per_block = 1 + caches_made_++ % 3;
  const int entries_each = longest_ * pages_per_block;
  std::vector<int> used;
  for (int sequence = 0; sequence < std::ssize(lengths_); ++sequence) {
    for (int row = 0; row < lengths_[sequence] / tokens_per_row; ++row) {
      const int entry = sequence * entries_each + row / page_rows_;
      if (keeps != nullptr && !keeps(sequence, row)) continue;
      if (used.empty() || used.back() != entry) used.push_back(entry);
    }
  }
  std::ranges::shuffle(used, test_.random());
  std::vector<int32_t> page_table(lengths_.size() * entries_each, INT32_MIN);
  for (int page = 0; page < std::ssize(used); ++page) page_table[used[page]] = page;
  return {.pages = test_.Allocate(used.size() * page_rows_ * format.bytes()),
          .page_table = test_.Upload(page_table),
          .format = format,
          .page_rows = page_rows_,
          .tokens_per_row = tokens_per_row,
          .pages_per_block = pages_per_block};
}

Stepper::Step Stepper::AllRows(LatentCache& cache) {
  std::vector<int> ends = lengths_;
  for (int& end : ends) end /= cache.tokens_per_row;
  cache.tokens_per_row = 1;
  return MakeStep(std::vector<int>(ends.size()), ends, 0);
}

void Stepper::Fill(LatentCache cache, const Tables<>& rows) {
  const Step step = AllRows(cache);
  test_.latent().StoreLatents(Gather(step, rows, cache.format.width), step.batch, cache);
}

Tables<> Stepper::Read(LatentCache cache) {
  const Step step = AllRows(cache);
  const int width = cache.format.width;
  const Rows queries = test_.UploadRows(std::vector<float>(step.rows * width), width);
  const Rows out = test_.AllocateRows(step.rows, width);
  test_.latent().AttendToLatents(queries, step.batch,
                                 {.recent = cache, .window = 1, .value_width = width}, out);
  Tables<> rows;
  Collect(step, out.floats(), width, rows);
  return rows;
}

}  // namespace conclave::kernels
