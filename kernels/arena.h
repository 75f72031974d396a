// Device memory that is handed out piece by piece and freed all at once.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <type_traits>
#include <vector>

#include "base/arithmetic.h"
#include "base/status.h"
#include "kernels/device.h"
#include "kernels/dry_run.h"

namespace conclave::kernels {

// Addresses never change, so whatever is queued or recorded with them stays valid.
class Arena {
 public:
  Arena(Device& device, Device::Usage usage) : device_(&device), usage_(usage) {}

  // Allocates nothing: its Take gives DryAddress(), and only adds to bytes().
  static Arena Counter() { return {}; }

  size_t bytes() const { return bytes_; }

  // Room for `count` values, with unspecified contents.
  template <typename Value>
  absl::StatusOr<Value*> Take(size_t count) {
    const size_t bytes = RoundUp(std::max<size_t>(count * sizeof(Value), 1), kDeviceAlignment);
    bytes_ += bytes;
    if (device_ == nullptr) return reinterpret_cast<Value*>(DryAddress());
    ASSIGN_OR_RETURN(DeviceMemory memory, device_->Allocate(bytes, usage_));
    return reinterpret_cast<Value*>(pieces_.emplace_back(std::move(memory)).get());
  }

  template <typename Value>
  absl::StatusOr<const Value*> Copy(const std::vector<Value>& values) {
    ASSIGN_OR_RETURN(std::byte* const copy, Take<std::byte>(values.size() * sizeof(Value)));
    device_->Upload(std::as_bytes(std::span(values)), copy);
    return reinterpret_cast<const Value*>(copy);
  }

 private:
  Arena() = default;

  Device* device_ = nullptr;
  Device::Usage usage_ = Device::Usage::kGrowing;
  size_t bytes_ = 0;
  std::vector<DeviceMemory> pieces_;
};

// Device::Upload and Device::Download, for arrays of any plain type.
template <typename Value>
void Upload(Device& device, std::span<const std::type_identity_t<Value>> from, Value* to) {
  device.Upload(std::as_bytes(from), reinterpret_cast<std::byte*>(to));
}

template <typename Value>
void Download(Device& device, const Value* from, std::span<Value> to) {
  device.Download(reinterpret_cast<const std::byte*>(from), std::as_writable_bytes(to));
}

}  // namespace conclave::kernels
