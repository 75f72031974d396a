// What a worker shows to probes and to its supervisor. It may lie in memory that processes share.
#pragma once

#include <atomic>
#include <cstdint>

namespace conclave::worker {

struct Vitals {
  enum class Stage : uint8_t { kJoining, kLoading, kWaiting, kReady };

  std::atomic<Stage> stage = Stage::kJoining;
  std::atomic<bool> draining = false;
  // Whether this worker, or one that it replaces, has ever held its weights.
  std::atomic<bool> has_loaded = false;
  // It has lost its stream, but must finish a step or a load before it can join again. It says so
  // at each heartbeat, and the supervisor clears this whenever it spares the worker for it.
  std::atomic<bool> delayed = false;
  // The supervisor counts it up each second, and a worker that is not frozen resets it.
  std::atomic<int> silent_seconds = 0;
};

}  // namespace conclave::worker
