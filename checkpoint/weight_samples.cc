#include "checkpoint/weight_samples.h"

#include <algorithm>
#include <span>
#include <thread>
#include <unordered_map>

#include "base/printable.h"
#include "base/status.h"

namespace conclave::checkpoint {
namespace {

// A read costs a page however short it is, so it is the number of samples that is rationed.
constexpr uint64_t kSampleBytes = 512;
constexpr size_t kExpertSamples = 8192;  // unless there are more experts than that
// The reads wait for the disk or the network, not for a core.
constexpr size_t kReaders = 16;
constexpr size_t kSamplesWorthAThread = 64;

}  // namespace

std::string_view WeightSamples::Take(const Manifest& manifest, const TensorStore& store) {
  std::call_once(once_, [&] {
    ChoosePlaces(manifest);
    ReadPlaces(store);
    is_taken_ = true;
  });
  return bytes_;
}

absl::Status WeightSamples::Verify(const model::WeightId& id, const TensorStore& store) const {
  if (!is_taken_) return absl::OkStatus();
  for (const Place& place : std::ranges::equal_range(places_, id, std::less(), &Place::id)) {
    std::string now(place.size, '\0');
    RETURN_IF_ERROR(store.Read(*place.tensor, {.offset = place.offset},
                               std::as_writable_bytes(std::span(now))));
    if (bytes_.compare(place.start, place.size, now) == 0) continue;
    return DataLoss("{} has changed since the model was opened. Start again to load the new file",
                    place.module.empty() ? "a weight" : Printable(place.module));
  }
  return absl::OkStatus();
}

// The middle of each weight's share of each of its tensors. Weights that are fused into one tensor
// lie there in the manifest's order.
std::vector<WeightSamples::Place> WeightSamples::AllPlaces(const Manifest& manifest) {
  struct Sharers {
    uint64_t count = 0;
    uint64_t placed = 0;
  };
  std::vector<Place> places;
  std::unordered_map<const Tensor*, Sharers> sharers;
  for (const auto& [id, matrix] : manifest) {
    for (const Tensor* tensor : matrix->tensors()) {
      places.push_back({.id = id, .module = matrix->module_name(), .tensor = tensor});
      ++sharers[tensor].count;
    }
  }
  for (Place& place : places) {
    auto& [count, placed] = sharers[place.tensor];
    const uint64_t share = place.tensor->bytes / count;
    place.size = std::min(kSampleBytes, share);
    place.offset = share * placed++ + (share - place.size) / 2;
  }
  return places;
}

void WeightSamples::ChoosePlaces(const Manifest& manifest) {
  const auto experts = static_cast<size_t>(std::ranges::count_if(manifest, [](const auto& entry) {
    return entry.first.expert != model::WeightId::kNone && entry.first.role == model::kDown;
  }));
  const size_t ration = std::max<size_t>(1, kExpertSamples / std::max<size_t>(1, experts));
  const std::vector<Place> all = AllPlaces(manifest);
  size_t bytes = 0;
  for (auto first = all.begin(); first != all.end();) {
    const model::WeightId& id = first->id;
    const auto last = std::find_if(first, all.end(), [&](const Place& each) {
      return each.id.layer != id.layer || each.id.expert != id.expert;
    });
    const std::span group(first, last);
    // Neighbouring experts start at different tensors, so that each layer has samples of them all.
    for (size_t i = 0; i < group.size(); ++i) {
      if (id.expert != model::WeightId::kNone && (i + id.expert) % group.size() >= ration) continue;
      places_.emplace_back(group[i]).start = bytes;
      bytes += group[i].size;
    }
    first = last;
  }
  bytes_.resize(bytes);
}

void WeightSamples::ReadPlaces(const TensorStore& store) {
  const std::span<std::byte> bytes = std::as_writable_bytes(std::span(bytes_));
  std::atomic<size_t> next = 0;
  const auto read = [&] {
    for (size_t i = next++; i < places_.size(); i = next++) {
      const Place& place = places_[i];
      // A file that cannot be read fails the load that follows, with its name.
      store.Read(*place.tensor, {.offset = place.offset}, bytes.subspan(place.start, place.size))
          .IgnoreError();
    }
  };
  std::vector<std::jthread> helpers(std::min(kReaders - 1, places_.size() / kSamplesWorthAThread));
  for (std::jthread& helper : helpers) helper = std::jthread(read);
  read();
}

}  // namespace conclave::checkpoint
