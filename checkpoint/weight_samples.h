// A few bytes of the weights, which tell two trainings of one model apart.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/status.h>

#include "checkpoint/files/tensor_store.h"
#include "checkpoint/manifest/ledger.h"

namespace conclave::checkpoint {

// Every tensor outside the experts has a sample, and every expert of every layer at least one.
// Both methods are safe to call from several threads.
class WeightSamples {
 public:
  // Reads the samples on the first call, and returns their bytes. The arguments must be the same
  // each time, and outlive this object.
  std::string_view Take(const Manifest& manifest, const TensorStore& store);

  // Fails if the samples that were taken of a weight are no longer in its files. That shows a
  // change which kept the file's size and date.
  absl::Status Verify(const model::WeightId& id, const TensorStore& store) const;

 private:
  struct Place {
    model::WeightId id;
    std::string_view module;
    const Tensor* tensor = nullptr;
    uint64_t offset = 0;
    size_t size = 0;
    size_t start = 0;  // in bytes_
  };

  static std::vector<Place> AllPlaces(const Manifest& manifest);
  void ChoosePlaces(const Manifest& manifest);
  void ReadPlaces(const TensorStore& store);

  std::once_flag once_;
  std::atomic<bool> is_taken_ = false;  // from then on the rest is constant
  std::vector<Place> places_;           // in the manifest's order
  std::string bytes_;
};

}  // namespace conclave::checkpoint
