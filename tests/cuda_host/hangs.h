// Faults that a test brings on by sending the process a signal. Neither ever ends.
//
//   SIGUSR2   the card hangs: its streams run no more work
//   SIGRTMIN  so does the driver: a call that queues work or asks after it never returns
#pragma once

namespace conclave::kernels::cuda_host {

void StopIfCardHangs();
void StopIfDriverHangs();
[[noreturn]] void HangForEver();

}  // namespace conclave::kernels::cuda_host
