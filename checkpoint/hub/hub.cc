#include "checkpoint/hub/hub.h"

#include <cerrno>
#include <cstdlib>
#include <system_error>
#include <utility>
#include <vector>

#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <spdlog/spdlog.h>

#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/files/config_file.h"
#include "checkpoint/files/weight_files.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/cached_copy.h"
#include "checkpoint/hub/downloader.h"
#include "checkpoint/hub/header_copies.h"
#include "checkpoint/hub/listing.h"
#include "checkpoint/hub/login.h"
#include "checkpoint/hub/needed_files.h"
#include "checkpoint/hub/repository.h"
#include "checkpoint/hub/settings.h"
#include "model/describe.h"
#include "model/family_choice.h"

namespace conclave::checkpoint {
namespace {

namespace fs = std::filesystem;

// Spares the user a long download of a model whose config already rules it out.
absl::Status CheckConfig(const fs::path& snapshot, std::string_view overrides) {
  Findings findings;
  ASSIGN_OR_RETURN(const model::Config config, ReadModelConfig(snapshot, overrides, findings));
  // Between two families, only the tensors can choose.
  const std::vector<const model::Family*> families = model::LabelledFamilies(config);
  if (families.size() == 1 && model::AcceptLabels(*families.front(), config)) {
    model::DescribeModel(*families.front(), config);
  }
  return findings.Verdict();
}

// A temporary folder of links to `names` in the snapshot. Stand-ins for weights go there, because
// in the cache they would pass for whole files.
absl::StatusOr<LocatedModel> MirrorSnapshot(const LocatedModel& snapshot, const FileNames& names) {
  std::error_code error;
  std::string folder = fs::absolute(fs::temp_directory_path(error) / "conclave-XXXXXX");
  if (!error && mkdtemp(folder.data()) == nullptr) error.assign(errno, std::generic_category());
  const auto failure = [&] {
    return FailedPrecondition("cannot write a temporary folder: {}. Set TMPDIR", error.message());
  };
  if (error) return failure();

  const auto remove = [](const fs::path* path) {
    std::error_code ignored;
    fs::remove_all(*path, ignored);
    delete path;
  };
  LocatedModel mirror = {
      .folder = folder, .commit = snapshot.commit, .headers_only = {new fs::path(folder), remove}};
  for (const std::string& name : names) {
    const fs::path link = mirror.folder / name;
    fs::create_directories(link.parent_path(), error);
    fs::create_symlink(snapshot.folder / name, link, error);
    if (error) return failure();
  }
  return mirror;
}

// Whether the hub could not be asked, as opposed to its answer being unusable.
bool IsOutOfReach(const absl::Status& error) {
  return absl::IsUnavailable(error) || absl::IsNotFound(error) || absl::IsPermissionDenied(error) ||
         absl::IsUnauthenticated(error) || absl::IsUnimplemented(error) ||
         absl::IsDeadlineExceeded(error);
}

// A complete cache may well be read-only.
void WarnUnlessRecorded(const absl::Status& recorded) {
  if (!recorded.ok()) spdlog::warn("{}", Message(recorded));
}

absl::StatusOr<std::vector<std::string>> DownloadSmallFiles(Listing& listing,
                                                            Downloader& downloader,
                                                            const fs::path& snapshot) {
  // In rounds, because a config may name an index, which in turn names the weights.
  for (std::vector<std::string> done;;) {
    const std::vector<std::string> names = SmallFiles(listing.names(), snapshot);
    if (names == done) return done;
    RETURN_IF_ERROR(CheckListed(names, listing.names()));
    RETURN_IF_ERROR(downloader.Download(names));
    RETURN_IF_ERROR(listing.LookUpWeights(snapshot));
    done = names;
  }
}

absl::StatusOr<LocatedModel> Download(Repository& repository, const HubCache& cache,
                                      const std::string& revision,
                                      const ProgressCallback& on_progress, Files wanted,
                                      std::string_view config_overrides) {
  ASSIGN_OR_RETURN(Listing listing, Listing::Fetch(repository, revision));
  LocatedModel snapshot = {.folder = cache.Snapshot(listing.commit()), .commit = listing.commit()};
  Downloader downloader(repository, cache, snapshot.commit, listing.files(), on_progress);

  const auto small_files = DownloadSmallFiles(listing, downloader, snapshot.folder);
  // Even after a failure, since that is when the snapshot is partial.
  if (std::error_code error; fs::exists(snapshot.folder, error)) {
    WarnUnlessRecorded(listing.RecordIn(cache));
  }
  RETURN_IF_ERROR(small_files.status());
  RETURN_IF_ERROR(CheckConfig(snapshot.folder, config_overrides));
  if (wanted == Files::kAllButWeights) return snapshot;

  ASSIGN_OR_RETURN(const std::vector<std::string> weights,
                   WeightFileNames(listing.names(), snapshot.folder));
  RETURN_IF_ERROR(CheckListed(weights, listing.names()));
  if (const auto missing = downloader.Missing(weights);
      wanted == Files::kAllButTensorData && !missing.empty()) {
    FileNames cached(weights.begin(), weights.end());
    for (const std::string& name : missing) cached.erase(name);
    cached.insert(small_files->begin(), small_files->end());
    ASSIGN_OR_RETURN(LocatedModel mirror, MirrorSnapshot(snapshot, cached));
    const absl::Status copied =
        CopyHeaders(repository, snapshot.commit, listing.files(), missing, mirror.folder);
    RETURN_IF_ERROR(IsOutOfReach(copied) ? absl::AbortedError(copied.message()) : copied);
    mirror.warnings = WarningsOfFilesLeft(listing.names(), weights, mirror.folder);
    return mirror;
  }
  RETURN_IF_ERROR(downloader.Download(weights));
  snapshot.warnings = WarningsOfFilesLeft(listing.names(), weights, snapshot.folder);

  // Only now, so that a branch goes on naming its last complete snapshot until there is a new one.
  WarnUnlessRecorded(cache.RecordCommit(revision, snapshot.commit));
  return snapshot;
}

std::string DescribeDoubt(const CachedCopy& copy) {
  return fmt::format("it has no {}, and nothing in the cache says whether the commit has",
                     absl::StrJoin(copy.unknown_files, ", "));
}

absl::StatusOr<LocatedModel> UseOffline(const absl::StatusOr<CachedCopy>& cached,
                                        const std::string& name, const HubSettings& settings) {
  if (absl::IsNotFound(cached.status())) {
    return NotFound("{} is not a folder, and {} (in {}). Unset HF_HUB_OFFLINE to download it", name,
                    Message(cached.status()), Printable(settings.cache.string()));
  }
  RETURN_IF_ERROR(cached.status());
  if (!cached->unknown_files.empty()) {
    spdlog::warn(
        "The cached copy of {} may be partial: {}. One start without HF_HUB_OFFLINE "
        "settles that",
        name, DescribeDoubt(*cached));
  }
  return cached->model;
}

absl::StatusOr<LocatedModel> LocateRepository(const std::string& name, const std::string& revision,
                                              const ProgressCallback& on_progress, Files wanted,
                                              std::string_view config_overrides) {
  if (!StaysInsideFolder(revision)) {
    return InvalidArgument("expected a branch, tag or commit as the revision, found \"{}\"",
                           Printable(revision));
  }
  ASSIGN_OR_RETURN(HubSettings settings, HubSettingsFromEnvironment());
  const HubCache cache(settings.cache, name);
  const absl::StatusOr<CachedCopy> cached = FindInCache(cache, revision, wanted);
  if (settings.offline) return UseOffline(cached, name, settings);
  const bool is_whole = cached.ok() && cached->unknown_files.empty();
  if (is_whole && IsCommit(revision) && !cached->lacks_chat_encoder) return cached->model;

  settings.token = CurrentToken(settings);
  const Tick on_wait = [&] {
    return !on_progress || on_progress({}) ? absl::OkStatus()
                                           : Cancelled("the download was cancelled");
  };
  // With a whole copy at hand, an unreachable hub is not worth waiting for.
  Repository repository(settings, name, /*is_patient=*/!is_whole, on_wait);
  absl::StatusOr<LocatedModel> downloaded =
      Download(repository, cache, revision, on_progress, wanted, config_overrides);
  if (!cached.ok() || !IsOutOfReach(downloaded.status())) return downloaded;
  if (!is_whole) {
    return Unavailable(
        "{}. The cached copy may be partial: {}. To use it as it is, set HF_HUB_OFFLINE=1",
        Message(downloaded.status()), DescribeDoubt(*cached));
  }
  spdlog::warn("Using the cached commit {} of {}: {}", cached->model.commit, name,
               Message(downloaded.status()));
  return cached->model;
}

// Only a repository's owner can change its files.
absl::Status AdviseACopy(const absl::Status& error, const std::string& name,
                         const std::string& revision) {
  const std::string quoted = absl::StrReplaceAll(Printable(revision), {{"'", R"('\'')"}});
  return InvalidArgument(
      "{}. Do that in a copy: run `hf download {}{} --local-dir FOLDER`, and then name FOLDER as "
      "the model",
      Message(error), name, revision.empty() ? "" : fmt::format(" --revision='{}'", quoted));
}

}  // namespace

absl::StatusOr<LocatedModel> LocateModel(const std::string& model, const std::string& revision,
                                         const ProgressCallback& on_progress, Files wanted,
                                         std::string_view config_overrides) {
  std::error_code error;
  if (fs::is_directory(model, error)) return LocatedModel{.folder = fs::absolute(model, error)};
  if (fs::exists(model, error)) {
    return InvalidArgument("expected a model's folder, found the file {}. Name the folder instead",
                           Printable(model));
  }
  if (!IsRepositoryName(model)) {
    return NotFound(
        "expected a folder or a Hugging Face name such as owner/name, found \"{}\", which is "
        "neither{}",
        Printable(model), error ? fmt::format(" ({})", error.message()) : "");
  }
  absl::StatusOr<LocatedModel> located = LocateRepository(
      model, revision.empty() ? "main" : revision, on_progress, wanted, config_overrides);
  if (IsAmbiguity(located.status())) return AdviseACopy(located.status(), model, revision);
  return located;
}

}  // namespace conclave::checkpoint
