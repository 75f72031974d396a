#include "cli/bench/load.h"

#include <algorithm>
#include <ctime>
#include <memory>
#include <utility>

#include <fmt/core.h>

#include "cli/bench/openai_protocol.h"
#include "cli/bench/workload.h"
#include "cli/console/progress_bar.h"

namespace conclave::cli {
namespace {

using Seconds = std::chrono::duration<double>;

// A request's clock runs while the others of its batch are prepared.
constexpr int kMostStartsAtOnce = 8;
constexpr double kProgressSeconds = 0.2;

class Load {
 public:
  Load(const BenchFlags& flags, const LoadPlan& plan, Traffic& traffic, HttpPool& pool)
      : flags_(flags), plan_(plan), traffic_(traffic), pool_(pool) {}

  LoadResult Run(const volatile std::sig_atomic_t& interrupted) && {
    const std::clock_t cpu_start = std::clock();
    while (ended_ < plan_.count && interrupted == 0) {
      for (int i = 0; i < kMostStartsAtOnce && MayStart() && next_due_ <= Now(); ++i) StartNext();
      const double wake = std::min(MayStart() ? next_due_ : next_progress_, next_progress_);
      pool_.Advance(start_ + std::chrono::duration_cast<BenchClock::duration>(Seconds(wake)));
      if (Now() >= next_progress_ || ended_ == plan_.count) ShowProgress();
    }
    result_.seconds = Now();
    result_.cpu_seconds = static_cast<double>(std::clock() - cpu_start) / CLOCKS_PER_SEC;
    for (Measurement& request : result_.requests) {
      if (request.ended > 0) continue;
      request.ended = result_.seconds;
      request.error = "the benchmark was interrupted";
    }
    return std::move(result_);
  }

 private:
  double Now() const { return Seconds(BenchClock::now() - start_).count(); }
  int started() const { return static_cast<int>(result_.requests.size()); }

  bool MayStart() const {
    return started() < plan_.count && traffic_.HasReady() &&
           (flags_.max_concurrency == 0 || pool_.in_flight() < flags_.max_concurrency);
  }

  void StartNext() {
    Traffic::Request next = traffic_.Next();
    Measurement& request = result_.requests.emplace_back(std::move(next.expected));
    request.due = next_due_;
    const auto reader = std::make_shared<StreamReader>(request);
    pool_.Start({.path = GenerationPath(flags_),
                 .body = std::move(next.body),
                 .on_bytes = [this, reader](std::string_view bytes) { reader->Read(bytes, Now()); },
                 .on_end =
                     [this, reader, &request,
                      then = std::move(next.on_end)](const absl::StatusOr<std::string>& body) {
                       reader->End(body.status(), Now());
                       ++ended_;
                       if (!request.error.empty()) ++failed_;
                       if (then) then(request);
                     }});
    request.sent = Now();
    result_.peak_concurrency = std::max(result_.peak_concurrency, pool_.in_flight());
    // The schedule is absolute, so that one late start does not delay all later ones.
    if (plan_.paced) next_due_ += arrivals_.NextGap();
  }

  void ShowProgress() {
    next_progress_ = Now() + kProgressSeconds;
    if (!plan_.shows_progress) return;
    bar_.Show("benchmark", ended_, plan_.count,
              fmt::format("{} requests, {} in flight, {} failed, {:.0f} s", plan_.count,
                          pool_.in_flight(), failed_, Now()));
  }

  const BenchFlags& flags_;
  const LoadPlan& plan_;
  Traffic& traffic_;
  HttpPool& pool_;
  Arrivals arrivals_{flags_};
  const BenchClock::time_point start_ = BenchClock::now();
  ProgressBar bar_;
  LoadResult result_;
  double next_due_ = 0;
  double next_progress_ = 0;
  int ended_ = 0;
  int failed_ = 0;
};

}  // namespace

LoadResult RunLoad(const BenchFlags& flags, const LoadPlan& plan, Traffic& traffic, HttpPool& pool,
                   const volatile std::sig_atomic_t& interrupted) {
  return Load(flags, plan, traffic, pool).Run(interrupted);
}

}  // namespace conclave::cli
