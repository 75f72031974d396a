#include "checkpoint/hub/cache.h"

#include <fcntl.h>

#include <random>
#include <system_error>

#include <absl/strings/ascii.h>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/json.h"
#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/files/open_file.h"
#include "checkpoint/files/weight_files.h"
#include "checkpoint/hub/repository.h"

namespace conclave::checkpoint {
namespace {

namespace fs = std::filesystem;

absl::Status WriteStatus(const fs::path& path, const std::error_code& error) {
  if (!error) return absl::OkStatus();
  return FailedPrecondition("cannot write {}: {}. Set HF_HOME to a folder that can be written",
                            Printable(path.string()), error.message());
}

absl::Status CreateFolder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  return WriteStatus(folder, error);
}

FileSizes ReadListing(const fs::path& path) {
  const absl::StatusOr<Json> tree = ReadJsonObject(path);
  if (!tree.ok() || tree->value("format_version", Json()) != 1) return {};
  const auto files = tree->find("files");
  if (files == tree->end() || !files->is_object()) return {};
  FileSizes sizes;
  for (const auto& [name, facts] : files->get_ref<const Json::object_t&>()) {
    const auto size = facts.find("size");
    if (size == facts.end() || !size->is_number_unsigned() || !StaysInsideFolder(name)) return {};
    sizes[name] = size->get<uint64_t>();
  }
  return sizes;
}

}  // namespace

std::optional<uint64_t> SizeOf(const fs::path& path) {
  std::error_code error;
  const uint64_t bytes = fs::file_size(path, error);
  return error ? std::nullopt : std::optional(bytes);
}

HubCache::HubCache(const fs::path& root, std::string repository) {
  const std::string name = "models--" + repository.replace(repository.find('/'), 1, "--");
  folder_ = root / name;
  locks_ = root / ".locks" / name;
}

fs::path HubCache::Snapshot(const std::string& commit) const {
  return folder_ / "snapshots" / commit;
}

fs::path HubCache::Blob(const std::string& hash) const { return folder_ / "blobs" / hash; }

fs::path HubCache::Lock(const std::string& hash) const { return locks_ / (hash + ".lock"); }

std::optional<std::string> HubCache::FindCommit(const std::string& revision) const {
  if (IsCommit(revision)) return revision;
  std::string commit = ReadTextFile(folder_ / "refs" / revision, 100).value_or("");
  absl::StripAsciiWhitespace(&commit);
  return IsCommit(commit) ? std::optional(commit) : std::nullopt;
}

FileSizes HubCache::FindListing(const std::string& commit) const {
  const FileSizes own = ReadListing(folder_ / "conclave" / (commit + ".json"));
  return own.empty() ? ReadListing(folder_ / "trees" / (commit + ".json")) : own;
}

bool HubCache::IsMarkedAbsent(const std::string& commit, const std::string& file) const {
  return SizeOf(folder_ / ".no_exist" / commit / file).has_value();
}

absl::Status HubCache::CreateFolders() const {
  RETURN_IF_ERROR(CreateFolder(folder_ / "blobs"));
  return CreateFolder(locks_);
}

absl::Status HubCache::RecordCommit(const std::string& revision, const std::string& commit) const {
  if (FindCommit(revision) == commit) return absl::OkStatus();
  return Write(folder_ / "refs" / revision, commit);
}

absl::Status HubCache::RecordListing(const std::string& commit, const FileSizes& files) const {
  if (FindListing(commit) == files) return absl::OkStatus();
  Json tree = {{"format_version", 1}};
  for (const auto& [name, bytes] : files) tree["files"][name]["size"] = bytes;
  return Write(folder_ / "conclave" / (commit + ".json"), tree.dump());
}

absl::Status HubCache::MarkAbsent(const std::string& commit, const std::string& file) const {
  if (IsMarkedAbsent(commit, file)) return absl::OkStatus();
  return Write(folder_ / ".no_exist" / commit / file, "");
}

absl::Status HubCache::Link(const std::string& hash, const std::string& commit,
                            const std::string& file) const {
  const fs::path link = Snapshot(commit) / file;
  RETURN_IF_ERROR(CreateFolder(link.parent_path()));
  std::error_code error;
  const fs::path draft = NewDraft();
  fs::create_symlink(Blob(hash).lexically_relative(link.parent_path()), draft, error);
  // Where there are no symbolic links, the snapshot holds the file itself.
  fs::rename(error ? Blob(hash) : draft, link, error);
  return WriteStatus(link, error);
}

fs::path HubCache::NewDraft() const {
  return Blob(fmt::format("draft-{:08x}.incomplete", std::random_device()()));
}

absl::Status HubCache::Write(const fs::path& path, std::string_view contents) const {
  const fs::path draft = NewDraft();
  RETURN_IF_ERROR(CreateFolder(path.parent_path()));
  RETURN_IF_ERROR(CreateFolder(draft.parent_path()));
  ASSIGN_OR_RETURN(const OpenFile file, OpenFile::Open(draft, O_WRONLY | O_CREAT | O_EXCL));
  RETURN_IF_ERROR(file.WriteAt(0, contents));
  // Else NFS may show other machines the name before the contents.
  RETURN_IF_ERROR(file.Sync());
  std::error_code error;
  fs::rename(draft, path, error);
  return WriteStatus(path, error);
}

}  // namespace conclave::checkpoint
