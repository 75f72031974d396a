#include "cli/flags/gpu_models.h"

#include <algorithm>
#include <charconv>

#include <absl/strings/ascii.h>

#include "base/status.h"

namespace conclave::cli {

// The totals that CUDA reports, rounded down. They are a little below those of nvidia-smi, which
// include the driver's own share, and they vary by about 0.1 GiB with the driver.
const std::vector<GpuModel>& KnownGpus() {
  static const std::vector<GpuModel> gpus = {
      {"h20", uint64_t{97'280} << 20},      {"h20-141g", uint64_t{143'000} << 20},
      {"h800", uint64_t{80'990} << 20},     {"h100", uint64_t{80'990} << 20},
      {"h200", uint64_t{143'000} << 20},    {"a100", uint64_t{80'990} << 20},
      {"a100-40g", uint64_t{40'300} << 20},
  };
  return gpus;
}

absl::StatusOr<GpuModel> FindGpu(std::string_view name_or_size) {
  const std::string text = absl::AsciiStrToLower(std::string(name_or_size));
  const auto known = std::ranges::find(KnownGpus(), text, &GpuModel::name);
  if (known != KnownGpus().end()) return *known;

  constexpr double kLargestGib = 1 << 20;
  double gib = 0;
  std::string_view unit =
      std::from_chars(text.data(), text.data() + text.size(), gib, std::chars_format::fixed).ptr;
  if (unit.starts_with(' ')) unit.remove_prefix(1);
  // A card's maker means GiB by GB.
  if (gib > 0 && gib <= kLargestGib &&
      (unit.empty() || unit == "g" || unit == "gb" || unit == "gib")) {
    return GpuModel{fmt::format("{} GiB", gib), static_cast<uint64_t>(gib * 0x1p30)};
  }
  std::string names;
  for (const GpuModel& gpu : KnownGpus()) names += gpu.name + ", ";
  return InvalidArgument("expected {}or a size in GiB such as 48", names);
}

}  // namespace conclave::cli
