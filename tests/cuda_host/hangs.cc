#include "tests/cuda_host/hangs.h"

#include <unistd.h>

#include <atomic>
#include <csignal>

namespace conclave::kernels::cuda_host {
namespace {

std::atomic<bool> card_hangs = false;
std::atomic<bool> driver_hangs = false;

void OnSignal(int signal) {
  card_hangs = true;
  if (signal == SIGRTMIN) driver_hangs = true;
}

[[gnu::constructor]] void ListenForSignals() {
  for (const int signal : {SIGUSR2, SIGRTMIN}) std::signal(signal, OnSignal);
}

}  // namespace

void StopIfCardHangs() {
  if (card_hangs) HangForEver();
}

void StopIfDriverHangs() {
  if (driver_hangs) HangForEver();
}

void HangForEver() {
  while (true) pause();
}

}  // namespace conclave::kernels::cuda_host
