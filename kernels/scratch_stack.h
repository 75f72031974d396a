// The memory in which a step keeps its activations.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <string_view>

#include "kernels/dry_run.h"
#include "kernels/operands.h"

namespace conclave::kernels {

// Buffers are taken by name, and given back when the innermost Scope ends. Operations run in the
// order in which they are queued, so a buffer may be given back once its last reader has been.
//
// The same calls give the same addresses, as a CUDA graph needs. Smaller buffers never take more
// room, so a dry run of the largest step sizes the stack for all.
class ScratchStack {
 public:
  class Scope {
   public:
    explicit Scope(ScratchStack& stack) : stack_(stack), used_(stack.used_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { stack_.used_ = used_; }

   private:
    ScratchStack& stack_;
    const size_t used_;
  };

  // Taking more than `capacity` aborts, with the buffer's name.
  ScratchStack(std::byte* memory, size_t capacity, Encoding activation_type)
      : memory_(memory), capacity_(capacity), activation_type_(activation_type) {}

  static ScratchStack ForDryRun(Encoding activation_type) {
    return {DryAddress(), std::numeric_limits<size_t>::max(), activation_type};
  }

  // The contents of all three are unspecified.
  Rows Activations(std::string_view name, int64_t count, int width) {
    return TakeRows(name, count, width, activation_type_);
  }
  // For what must not be rounded on any device, such as a router's logits.
  Rows Floats(std::string_view name, int64_t count, int width) {
    return TakeRows(name, count, width, Encoding::kFloat32);
  }
  template <typename Value>
  Value* Take(std::string_view name, size_t count) {
    return reinterpret_cast<Value*>(TakeBytes(name, count * sizeof(Value)));
  }

  Encoding activation_type() const { return activation_type_; }
  size_t peak_bytes() const { return peak_; }
  // Whether some buffer had more rows than an operation can index.
  bool had_too_many_rows() const { return had_too_many_rows_; }

 private:
  Rows TakeRows(std::string_view name, int64_t count, int width, Encoding type);
  std::byte* TakeBytes(std::string_view name, size_t bytes);

  std::byte* memory_;
  size_t capacity_;
  Encoding activation_type_;
  size_t used_ = 0;
  size_t peak_ = 0;
  bool had_too_many_rows_ = false;
};

}  // namespace conclave::kernels
