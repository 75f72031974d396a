#include "kernels/cpu/multiply/stream_fetch.h"

namespace conclave::kernels::cpu {
namespace {

bool IsIntel() {
#ifdef __x86_64__
  __builtin_cpu_init();
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

}  // namespace

FetchOrder FetchOrder::AcrossPages() {
  // The first page's last line has its turn almost this late.
  constexpr int kLeadLines = kLines - kPageLines;
  FetchOrder order{.stride = kPageLines * kLineBytes};
  for (int line = 0; line < kLines; ++line) {
    const int fetched = kLeadLines + line % kPages * kPageLines + line / kPages;
    order.offsets[line] = static_cast<uint16_t>((fetched - line) * kLineBytes);
  }
  return order;
}

const FetchOrder kFetchOrder = IsIntel() ? FetchOrder::AcrossPages() : FetchOrder();

}  // namespace conclave::kernels::cpu
