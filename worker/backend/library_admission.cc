#include "worker/backend/library_admission.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <variant>

#include <spdlog/spdlog.h>

#include "base/digest.h"
#include "base/file.h"
#include "base/printable.h"
#include "base/status.h"
#include "base/version.h"
#include "kernels/block_float8.h"
#include "kernels/cuda/libraries/flashinfer_mla.h"
#include "kernels/cuda/libraries/flashinfer_prefill.h"
#include "kernels/cuda/trial/trial.h"
#include "worker/backend/trial_process.h"

namespace conclave::worker {
namespace {

using kernels::Library;
namespace fs = std::filesystem;

// A verdict's file holds this, or else why the library was refused.
constexpr std::string_view kAdmitted = "admitted";

bool HasUseFor(Library library, const checkpoint::Checkpoint& checkpoint) {
  const auto has_weights = [&](Encoding encoding) {
    return std::ranges::count(checkpoint.matrix_encodings(), encoding) > 0;
  };
  const std::vector<model::LayerSpec>& layers = checkpoint.model().layers;
  for (int index = 0; index < std::ssize(layers); ++index) {
    const auto* gqa = std::get_if<model::GqaSpec>(&layers[index].attention);
    const auto* mla = std::get_if<model::MlaSpec>(&layers[index].attention);
    const bool expands =
        mla != nullptr && kernels::cuda::FlashInferHasPrefill(mla->query_size(), mla->value_size);
    const auto uses = [&] {
      switch (library) {
        case Library::kDense:
          return has_weights(Encoding::kBfloat16) || expands;
        case Library::kFloat8Dense:
          return has_weights(Encoding::kFloat8);
        case Library::kFloat8Experts:
          return layers[index].moe() != nullptr &&
                 kernels::IsBlockFloat8(checkpoint.Format({model::kUp, index, 0}));
        case Library::kGqaPrefill:
          return gqa != nullptr &&
                 kernels::cuda::FlashInferHasPrefill(gqa->head_size, gqa->head_size);
        case Library::kMlaPrefill:
          return expands;
        case Library::kMlaDecode:
          return mla != nullptr &&
                 kernels::cuda::FlashInferHasMla(mla->heads, mla->row_size(), mla->latent_size);
      }
      return false;
    };
    if (uses()) return true;
  }
  return false;
}

// Empty if the user has no folder for caches.
fs::path FolderOfVerdicts(const kernels::TrialGround& ground) {
  const auto variable = [](const char* name) {
    const char* value = std::getenv(name);
    return fs::path(value == nullptr ? "" : value);
  };
  fs::path cache = variable("XDG_CACHE_HOME");
  if (!cache.is_absolute()) cache = variable("HOME") / ".cache";
  if (!cache.is_absolute()) return {};
  const fs::path program = "/proc/self/exe";
  std::error_code ignored;
  Digest digest(Digest::Algorithm::kSha256);
  digest.Add(fmt::format("{}\n{} {} {}", ground.description, Version(),
                         fs::file_size(program, ignored),
                         fs::last_write_time(program, ignored).time_since_epoch().count()));
  return cache / "conclave/gpu-libraries" / digest.Finish().substr(0, 16);
}

// A machine's ranks may all write at once. A verdict that cannot be kept is only found again.
void Remember(const fs::path& file, std::string_view verdict) {
  const fs::path draft = fmt::format("{}.{}", file.string(), getpid());
  std::error_code error;
  fs::create_directories(file.parent_path(), error);
  if (std::ofstream(draft) << verdict << std::flush) fs::rename(draft, file, error);
  fs::remove(draft, error);
}

absl::Status Judge(const kernels::LibraryNames& library, int ordinal, const fs::path& folder) {
  const fs::path file = folder / library.key;
  const std::string known = folder.empty() ? "" : ReadTextFile(file, 4 << 10).value_or("");
  if (known == kAdmitted) return absl::OkStatus();
  if (!known.empty())
    return FailedPrecondition("{} (delete {} to try again)", known, file.string());

  spdlog::info("trying {} for {}", library.maker, library.work);
  const absl::Status verdict = TryLibraryApart(ordinal, library.library);
  if (!folder.empty() && (verdict.ok() || absl::IsFailedPrecondition(verdict))) {
    Remember(file, verdict.ok() ? kAdmitted : Message(verdict));
  }
  return verdict;
}

}  // namespace

std::vector<Library> AdmitLibraries(const checkpoint::Checkpoint& checkpoint, int ordinal) {
  const absl::StatusOr<kernels::TrialGround> ground = kernels::FindTrialGround(ordinal);
  // Making the device then fails too, and says why.
  if (!ground.ok()) return {};
  const fs::path folder = FolderOfVerdicts(*ground);
  std::vector<Library> admitted;
  for (const kernels::LibraryNames& each : kernels::kLibraries) {
    if (!RunsOn(each.library, ground->is_hopper) || !HasUseFor(each.library, checkpoint)) continue;
    if (const absl::Status verdict = Judge(each, ordinal, folder); verdict.ok()) {
      admitted.push_back(each.library);
    } else {
      spdlog::warn("{} use the portable kernels, not {}: {}", each.work, each.maker,
                   Printable(Message(verdict)));
    }
  }
  return admitted;
}

}  // namespace conclave::worker
