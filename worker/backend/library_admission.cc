#include "worker/backend/library_admission.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <set>
#include <string>
#include <variant>

#include <spdlog/spdlog.h>

#include "base/digest.h"
#include "base/file.h"
#include "base/printable.h"
#include "base/status.h"
#include "base/version.h"
#include "kernels/cuda/libraries/library_uses.h"
#include "kernels/cuda/trial/trial.h"
#include "worker/backend/trial_process.h"
#include "worker/cache/cache_budget.h"

namespace conclave::worker {
namespace {

using kernels::Library;
namespace cuda = kernels::cuda;
namespace fs = std::filesystem;

// A verdict's file holds this, or else why the library was refused.
constexpr std::string_view kAdmitted = "admitted";

// The libraries for one layer's attention, with this KV cache.
struct AttentionUses {
  std::optional<Library> prefill;
  std::optional<Library> decode;
};

AttentionUses UsesOf(const model::LayerSpec& layer, Encoding cache, int page_tokens) {
  AttentionUses uses;
  if (const auto* gqa = std::get_if<model::GqaSpec>(&layer.attention)) {
    if (cuda::CanPrefill(gqa->head_size, gqa->head_size, cache))
      uses.prefill = Library::kGqaPrefill;
    uses.decode =
        cuda::GqaDecoderFor(gqa->heads, gqa->kv_heads, gqa->head_size, cache, page_tokens);
  } else if (const auto* mla = std::get_if<model::MlaSpec>(&layer.attention)) {
    if (cuda::CanPrefill(mla->query_size(), mla->value_size, cache)) {
      uses.prefill = Library::kMlaPrefill;
    }
    uses.decode = cuda::MlaDecoderFor(mla->heads, {cache, mla->row_size(), mla->rotary_size},
                                      mla->latent_size);
  }
  return uses;
}

// It goes by the layer's first expert.
std::optional<cuda::ExpertsLibrary> LibraryOfExperts(const checkpoint::Checkpoint& checkpoint,
                                                     int layer) {
  if (checkpoint.model().layers[layer].moe() == nullptr) return std::nullopt;
  const auto format = [&](auto role) { return checkpoint.Format({role, layer, 0}); };
  kernels::HeldExperts first;
  first.Add(format(model::kGate), format(model::kUp), format(model::kDown));
  return cuda::LibraryFor(first.format);
}

std::set<Library> UsefulLibraries(const checkpoint::Checkpoint& checkpoint,
                                  const control::EngineSettings& settings) {
  const model::ModelDescription& model = checkpoint.model();
  std::set<Library> useful;
  for (const Encoding weights : checkpoint.matrix_encodings()) {
    if (weights == Encoding::kBfloat16) useful.insert(Library::kDense);
    if (weights == Encoding::kFloat8) useful.insert(Library::kFloat8Dense);
  }
  // The engine refuses a type that it does not know.
  const Encoding cache = FindEncoding(settings.cache_type()).value_or(Encoding::kFloat32);
  const bool can_decode = cuda::CanAddress(
      settings.max_num_seqs(), ContextLimit(settings, model.max_positions), settings.block_size());
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    const auto [prefill, decode] = UsesOf(model.layers[layer], cache, settings.block_size());
    if (prefill) useful.insert(*prefill);
    if (decode && can_decode) useful.insert(*decode);
    if (const auto experts = LibraryOfExperts(checkpoint, layer)) useful.insert(experts->library);
  }
  // It does the expansion.
  if (useful.contains(Library::kMlaPrefill)) useful.insert(Library::kDense);
  return useful;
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

std::vector<Library> AdmitLibraries(const checkpoint::Checkpoint& checkpoint,
                                    const control::EngineSettings& settings, int ordinal) {
  const absl::StatusOr<kernels::TrialGround> ground = kernels::FindTrialGround(ordinal);
  // Making the device then fails too, and says why.
  if (!ground.ok()) return {};
  const fs::path folder = FolderOfVerdicts(*ground);
  std::vector<Library> admitted;
  for (const Library library : UsefulLibraries(checkpoint, settings)) {
    if (!RunsOn(library, ground->is_hopper)) continue;
    const kernels::LibraryNames& each = NamesOf(library);
    if (const absl::Status verdict = Judge(each, ordinal, folder); verdict.ok()) {
      admitted.push_back(library);
    } else {
      spdlog::warn("{} use the portable kernels, not {}: {}", each.work, each.maker,
                   Printable(Message(verdict)));
    }
  }
  return admitted;
}

}  // namespace conclave::worker
