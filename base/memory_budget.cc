#include "base/memory_budget.h"

#include <atomic>
#include <cstdint>
#include <utility>

#include "base/printable.h"
#include "base/status.h"

namespace conclave {
namespace {

constexpr size_t kSmallRequestBytes = 256 << 10;
constexpr size_t kMediumRequestBytes = 4 << 20;

enum class Refusal : uint8_t { kNone, kForNow, kForEver };

thread_local const MemoryCharge* current_request = nullptr;

// How full a request of this size may make the budget.
size_t Ceiling(size_t limit, size_t request_bytes, bool for_reply) {
  if (request_bytes <= kSmallRequestBytes) return for_reply ? SIZE_MAX : limit;
  const size_t sixteenths = request_bytes <= kMediumRequestBytes ? 14 : 12;
  return limit / 16 * (sixteenths + (for_reply ? 1 : 0));
}

}  // namespace

struct MemoryBudget::Pool {
  explicit Pool(size_t bytes) : limit(bytes) {}

  void NotePeak(size_t now) {
    size_t known = peak;
    while (now > known && !peak.compare_exchange_weak(known, now)) continue;
  }

  bool AddWithin(size_t more, size_t ceiling) {
    size_t before = used;
    do {
      if (before + more > ceiling) return false;
    } while (!used.compare_exchange_weak(before, before + more));
    NotePeak(before + more);
    return true;
  }

  const size_t limit;
  std::atomic<size_t> used = 0;
  std::atomic<size_t> peak = 0;
};

struct MemoryCharge::Account {
  explicit Account(std::shared_ptr<MemoryBudget::Pool> budget) : pool(std::move(budget)) {}

  const std::shared_ptr<MemoryBudget::Pool> pool;
  std::atomic<size_t> bytes = 0;
  std::atomic<Refusal> refusal = Refusal::kNone;
};

MemoryBudget::MemoryBudget(size_t limit) : pool_(std::make_shared<Pool>(limit)) {}

size_t MemoryBudget::limit() const { return pool_->limit; }
size_t MemoryBudget::used() const { return pool_->used; }
size_t MemoryBudget::peak() const { return pool_->peak; }
void MemoryBudget::ForgetPeak() { pool_->peak = used(); }

MemoryCharge::MemoryCharge(const MemoryBudget& budget)
    : account_(std::make_shared<Account>(budget.pool_)) {}

MemoryCharge MemoryCharge::ForThisThread() {
  return current_request == nullptr ? MemoryCharge() : current_request->Another();
}

MemoryCharge::MemoryCharge(MemoryCharge&& other) noexcept
    : account_(std::move(other.account_)), bytes_(std::exchange(other.bytes_, 0)) {}

MemoryCharge& MemoryCharge::operator=(MemoryCharge&& other) noexcept {
  if (this == &other) return *this;
  Set(0);
  account_ = std::move(other.account_);
  bytes_ = std::exchange(other.bytes_, 0);
  return *this;
}

absl::Status MemoryCharge::Take(size_t more) { return TakeWithin(more, /*for_reply=*/false); }

absl::Status MemoryCharge::TakeForReply(size_t more) {
  return TakeWithin(more, /*for_reply=*/true);
}

absl::Status MemoryCharge::TakeWithin(size_t more, bool for_reply) {
  RETURN_IF_ERROR(refusal());
  if (account_) {
    const size_t total = account_->bytes + more;
    const size_t ceiling = Ceiling(account_->pool->limit, total, for_reply);
    if (!account_->pool->AddWithin(more, ceiling)) {
      const bool too_large = total > Ceiling(account_->pool->limit, total, /*for_reply=*/false);
      account_->refusal = too_large ? Refusal::kForEver : Refusal::kForNow;
      return refusal();
    }
    account_->bytes += more;
  }
  bytes_ += more;
  return absl::OkStatus();
}

bool MemoryCharge::HasRoomForReplies() const {
  if (!account_) return true;
  const MemoryBudget::Pool& pool = *account_->pool;
  return pool.used < Ceiling(pool.limit, account_->bytes, /*for_reply=*/true);
}

void MemoryCharge::Set(size_t bytes) {
  // It wraps around if the charge shrinks, and so do the sums.
  const size_t change = bytes - std::exchange(bytes_, bytes);
  if (!account_ || change == 0) return;
  account_->bytes += change;
  account_->pool->NotePeak(account_->pool->used += change);
}

MemoryCharge MemoryCharge::Split(size_t bytes) {
  CONCLAVE_CHECK(bytes <= bytes_);
  MemoryCharge part = Another();
  part.bytes_ = bytes;
  bytes_ -= bytes;
  return part;
}

absl::Status MemoryCharge::refusal() const {
  if (!account_ || account_->refusal == Refusal::kNone) return absl::OkStatus();
  const size_t limit = account_->pool->limit;
  if (account_->refusal == Refusal::kForEver) {
    return InvalidArgument(
        "the request needs more memory than one may have of the server's {} "
        "(--request-memory-mib); ask for fewer choices, tokens or log-probabilities at a time",
        PrintableBytes(limit));
  }
  return ResourceExhausted(
      "open requests have left too little of the server's {} (--request-memory-mib) for one of "
      "this size; try again later",
      PrintableBytes(limit));
}

WorkingFor::WorkingFor(const MemoryCharge& request)
    : request_(request.Another()), outer_(std::exchange(current_request, &request_)) {}

WorkingFor::~WorkingFor() { current_request = outer_; }

}  // namespace conclave
