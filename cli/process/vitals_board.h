// The vitals of a machine's workers, in memory that they share with their supervisor.
#pragma once

#include <memory>
#include <span>

#include <absl/status/statusor.h>

#include "worker/health/vitals.h"

namespace conclave::cli {

class VitalsBoard {
 public:
  // Where a supervised worker finds the board.
  static constexpr int kInheritedDescriptor = 3;

  static absl::StatusOr<std::unique_ptr<VitalsBoard>> Create(int count);
  static absl::StatusOr<std::unique_ptr<VitalsBoard>> Inherit(int count);
  VitalsBoard(const VitalsBoard&) = delete;
  VitalsBoard& operator=(const VitalsBoard&) = delete;
  ~VitalsBoard();

  int descriptor() const { return descriptor_; }
  std::span<worker::Vitals> workers() const { return workers_; }

 private:
  VitalsBoard(int descriptor, std::span<worker::Vitals> workers)
      : descriptor_(descriptor), workers_(workers) {}
  static absl::StatusOr<std::unique_ptr<VitalsBoard>> Map(int descriptor, int count);

  int descriptor_;
  std::span<worker::Vitals> workers_;
};

}  // namespace conclave::cli
