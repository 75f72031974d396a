#include "kernels/scratch_stack.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"

namespace conclave::kernels {

Rows ScratchStack::TakeRows(std::string_view name, int64_t count, int width, Encoding type) {
  if (!std::in_range<int>(count)) {
    had_too_many_rows_ = true;
    count = 0;
  }
  return {TakeBytes(name, BytesPerValue(type) * width * count), static_cast<int>(count), width,
          type};
}

std::byte* ScratchStack::TakeBytes(std::string_view name, size_t bytes) {
  bytes = RoundUp(bytes, kDeviceAlignment);
  if (bytes > capacity_ - used_) {
    FailCheck(fmt::format("the scratch has room for {}", name).c_str(), __FILE__, __LINE__);
  }
  peak_ = std::max(peak_, used_ + bytes);
  return memory_ + std::exchange(used_, used_ + bytes);
}

}  // namespace conclave::kernels
