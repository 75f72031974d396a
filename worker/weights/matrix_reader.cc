#include "worker/weights/matrix_reader.h"

#include <malloc.h>

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace conclave::worker {

MatrixReader::MatrixReader(const checkpoint::Checkpoint& checkpoint,
                           const std::vector<model::WeightId>& ids)
    : MatrixReader(ids.size(), [&checkpoint, ids](size_t index, HostMatrix& out) {
        return checkpoint.ReadMatrix(ids[index], out);
      }) {}

MatrixReader::MatrixReader(size_t count, Read read) : count_(count), read_(std::move(read)) {
  for (size_t lane = 0; lane < std::min(kLanes, count_); ++lane) {
    lanes_[lane].thread = std::thread(&MatrixReader::Fill, this, lane);
  }
}

MatrixReader::~MatrixReader() {
  {
    const Lock lock(mutex_);
    stopping_ = true;
  }
  for (Lane& lane : lanes_) {
    lane.changed.notify_one();
    if (lane.thread.joinable()) lane.thread.join();
    lane.matrix = {};
  }
  // The allocator would keep the buffers' pages for threads that have ended.
  malloc_trim(0);
}

absl::StatusOr<const HostMatrix*> MatrixReader::Next() {
  CONCLAVE_CHECK(given_ < count_);
  Lock lock(mutex_);
  TakeBackGiven();
  lent_ = &lanes_[given_++ % kLanes];
  lent_->changed.wait(lock, [&] { return lent_->is_filled; });
  RETURN_IF_ERROR(lent_->status);
  return &lent_->matrix;
}

bool MatrixReader::AwaitNext(std::chrono::steady_clock::time_point until) {
  Lock lock(mutex_);
  TakeBackGiven();
  Lane& lane = lanes_[given_ % kLanes];
  return lane.changed.wait_until(lock, until, [&] { return lane.is_filled; });
}

bool MatrixReader::IsFull() {
  const Lock lock(mutex_);
  const size_t filled = std::ranges::count_if(lanes_, &Lane::is_filled);
  return filled >= std::min(kLanes, count_ - given_);
}

void MatrixReader::TakeBackGiven() {
  if (lent_ == nullptr) return;
  lent_->is_filled = false;
  std::exchange(lent_, nullptr)->changed.notify_one();
}

void MatrixReader::Fill(size_t first) {
  Lane& lane = lanes_[first];
  for (size_t index = first; index < count_; index += kLanes) {
    lane.status = read_(index, lane.matrix);
    Lock lock(mutex_);
    lane.is_filled = true;
    lane.changed.notify_one();
    lane.changed.wait(
        lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return !lane.is_filled || stopping_; });
    if (stopping_) return;
  }
}

}  // namespace conclave::worker
