#include "net/event_loop.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <thread>
#include <utility>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>

#include "base/step_allowance.h"
#include "base/task_queue.h"
#include "base/tiered_queue.h"
#include "net/detour.h"

namespace conclave::net {
namespace {

namespace asio = boost::asio;

void Repeat(const std::shared_ptr<asio::steady_timer>& timer, std::chrono::milliseconds period,
            EventLoop::Task task) {
  timer->expires_after(period);
  timer->async_wait([timer, period, task = std::move(task)](boost::system::error_code error) {
    if (error) return;
    task();
    Repeat(timer, period, task);
  });
}

// What the kernel is told of threads whose work is long anyway.
constexpr int kPatient = 5;

// For each byte that a class takes. That is some milliseconds in the smallest.
constexpr int64_t kTemplateStepsOfAByte = 32;

size_t ThreadsForLargeWork() { return std::clamp(std::thread::hardware_concurrency() / 2, 2U, 4U); }

struct Offloaded {
  std::function<EventLoop::Task()> work;
  EventLoop::Terms terms;
  Detour detour;
};

}  // namespace

struct EventLoop::State {
  struct SizeClass {
    size_t most_bytes;
    TaskQueue queue;
  };

  ~State() { Close(); }

  // The queues post to each other, so all must be closed before any is destroyed.
  void Close();
  // Null for work of no known size.
  SizeClass* ClassOf(const Offloaded& job);
  void Queue(std::shared_ptr<Offloaded> job);
  void Work(const std::shared_ptr<Offloaded>& job);
  void QueueErrand(const std::shared_ptr<Offloaded>& job);

  asio::io_context context{1};
  asio::signal_set signals{context};
  // The smallest have more threads than they need cores, for the few among them that are slow.
  std::array<SizeClass, 4> sized{{{8 << 10, {8, 0}},
                                  {128 << 10, {4, 0}},
                                  {2 << 20, {ThreadsForLargeWork(), kPatient}},
                                  {SIZE_MAX, {ThreadsForLargeWork(), kPatient}}}};
  TaskQueue unsized{8, 0};
  TieredQueue errands{{{2, 0, std::chrono::milliseconds(50)},
                       {1, kPatient, std::chrono::milliseconds(500)},
                       {2, kPatient}}};
};

void EventLoop::State::Close() {
  errands.Close();
  for (SizeClass& size_class : sized) size_class.queue.Close();
  unsized.Close();
}

EventLoop::State::SizeClass* EventLoop::State::ClassOf(const Offloaded& job) {
  if (!job.terms.bytes) return nullptr;
  return &*std::ranges::lower_bound(sized, *job.terms.bytes, {}, &SizeClass::most_bytes);
}

void EventLoop::State::Queue(std::shared_ptr<Offloaded> job) {
  SizeClass* const size_class = ClassOf(*job);
  const size_t bytes = job->terms.bytes.value_or(0);
  TaskQueue& queue = size_class == nullptr ? unsized : size_class->queue;
  queue.Post(bytes, [this, job = std::move(job)] { Work(job); });
}

void EventLoop::State::Work(const std::shared_ptr<Offloaded>& job) {
  const SizeClass* const size_class = ClassOf(*job);
  const bool can_move_up = size_class != nullptr && size_class != &sized.back();
  const StepAllowance allowance(can_move_up ? kTemplateStepsOfAByte *
                                                  static_cast<int64_t>(size_class->most_bytes)
                                            : StepAllowance::kUnlimited);
  Task then;
  const auto work = [&] { then = job->work(); };
  bool needs_errand = false;
  if (job->terms.lane == Lane::kUsual) {
    work();
  } else {
    needs_errand = !job->detour.Run(work);
  }
  // What the work and its task captured belongs to the loop, so it is released there.
  if (!needs_errand && !allowance.ran_out()) {
    return asio::post(context, [then = std::exchange(then, nullptr),
                                captures = std::exchange(job->work, nullptr)] { then(); });
  }
  asio::post(context, [dropped = std::exchange(then, nullptr)] {});
  if (needs_errand) return QueueErrand(job);
  job->terms.bytes = size_class->most_bytes + 1;
  Queue(job);
}

void EventLoop::State::QueueErrand(const std::shared_ptr<Offloaded>& job) {
  errands.Post(job->detour.errand_bytes(), [this, job](const TieredQueue::MustYield& must_yield) {
    const std::stop_token& abandoned = job->terms.abandoned;
    const bool done =
        !abandoned.stop_requested() && job->detour.DoErrand([&](std::chrono::nanoseconds spent) {
          return abandoned.stop_requested() || must_yield(spent);
        });
    if (!done && !abandoned.stop_requested()) return false;
    if (!done) job->detour.Cancel();
    Queue(job);
    return true;
  });
}

EventLoop::EventLoop() : state_(std::make_unique<State>()) {}
EventLoop::~EventLoop() = default;

void EventLoop::Run() {
  const auto keep_running = asio::make_work_guard(state_->context);
  state_->context.run();
  state_->Close();
}

void EventLoop::Stop() { state_->context.stop(); }

void EventLoop::Post(Task task) { asio::post(state_->context, std::move(task)); }

void EventLoop::Offload(std::function<Task()> work, Terms terms) {
  state_->Queue(std::make_shared<Offloaded>(Offloaded{std::move(work), std::move(terms)}));
}

void EventLoop::Every(std::chrono::milliseconds period, Task task) {
  Repeat(std::make_shared<asio::steady_timer>(state_->context), period, std::move(task));
}

void EventLoop::OnTermination(std::function<void(int signal)> handler) {
  state_->signals.add(SIGINT);
  state_->signals.add(SIGTERM);
  state_->signals.async_wait(
      [this, handler = std::move(handler)](boost::system::error_code error, int signal) {
        if (error) return;
        handler(signal);
        OnTermination(handler);
      });
}

asio::io_context& EventLoop::context() { return state_->context; }

}  // namespace conclave::net
