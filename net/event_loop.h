// The thread on which all of the coordinator's state lives, so that none of it needs a lock.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <stop_token>
#include <utility>

namespace boost::asio {
class io_context;  // NOLINT(readability-identifier-naming)
}

namespace conclave::net {

class EventLoop {
 public:
  using Task = std::function<void()>;
  // Work in the slow lane may take a Detour. It is then run twice, and its first task is dropped.
  enum class Lane : bool { kUsual, kSlow };
  struct Terms {
    // What the work reads. It shares threads only with work of about its size. If it renders a
    // template that is slow for that size, its task is dropped and it is run again as larger work.
    std::optional<size_t> bytes;
    Lane lane = Lane::kUsual;
    // Ends a detour. The work is still run, so that it can release what it holds.
    std::stop_token abandoned;
  };

  EventLoop();
  ~EventLoop();

  // Runs tasks on the calling thread until Stop, then waits for work that Offload has started.
  void Run();

  // These three may be called from any thread.
  void Stop();
  void Post(Task task);
  // Runs slow `work` on another thread, and then the task that it returns on the loop.
  void Offload(std::function<Task()> work, Terms terms);
  void Offload(std::function<Task()> work) { Offload(std::move(work), Terms()); }

  void Every(std::chrono::milliseconds period, Task task);
  // On each SIGINT or SIGTERM.
  void OnTermination(std::function<void(int signal)> handler);

  boost::asio::io_context& context();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace conclave::net
