#include "checkpoint/files/tensor_store.h"

#include <fcntl.h>

#include <iterator>
#include <string_view>
#include <utility>

#include <re2/re2.h>

#include "base/printable.h"
#include "base/status.h"

namespace conclave::checkpoint {
namespace {

void ReportUnreadable(const std::string& name, const absl::Status& error, size_t indexed_tensors,
                      Findings& findings) {
  if (absl::IsNotFound(error)) {
    const std::string contents =
        indexed_tensors > 0 ? fmt::format("with {} tensors", indexed_tensors) : "of weights";
    findings.AddFault("missing file",
                      fmt::format("{}: expected a file {}, found no such file. Download it",
                                  Printable(name), contents));
  } else if (absl::IsDataLoss(error)) {
    findings.AddFault("damaged file", fmt::format("{}: {}. Download the file again",
                                                  Printable(name), Message(error)));
  } else {
    findings.AddFault("unreadable file", fmt::format("{}: {}", Printable(name), Message(error)));
  }
}

void ReportUnchosen(const FileNames& present, const WeightFiles& chosen, Findings& findings) {
  if (!chosen.stale_index.empty()) {
    findings.AddNotice("stale index", fmt::format("set aside {}: it names files that are gone",
                                                  Printable(chosen.stale_index)));
  }
  WarnOfSpareFiles(present, chosen.names, findings);
  if (present.contains("adapter_config.json")) {
    findings.AddWarning("adapter config",
                        "adapter_config.json has no weights beside it, so no adapter is applied");
  }
}

// PyTorch's wrappers for compiling, recomputing and sharding each add a level to a module's name.
// One at the start is a prefix like any other.
void DropWrapperNames(TensorsByName& tensors, Findings& findings) {
  static const RE2 wrappers(
      R"((?:\.(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module))+\.)", RE2::Latin1);
  for (auto next = tensors.begin(); next != tensors.end();) {
    const auto tensor = next++;
    if (tensor->first.find("._") == std::string::npos) continue;
    std::string name = tensor->first;
    if (RE2::GlobalReplace(&name, wrappers, ".") == 0) continue;
    if (tensors.try_emplace(name, tensor->second).second) {
      findings.AddWarning("wrapper", fmt::format("{} has a wrapper's name in it, and is read as {}",
                                                 Printable(tensor->first), Printable(name)));
    } else {
      findings.AddFault(
          "wrapped twin",
          fmt::format("{}: expected one copy, found another as {}. Save the model again",
                      Printable(name), Printable(tensor->first)));
    }
    tensors.erase(tensor);
  }
}

}  // namespace

TensorStore::TensorStore(std::filesystem::path folder, Findings& findings)
    : folder_(std::move(folder)) {
  if (const absl::Status added = AddFiles(findings); !added.ok()) {
    findings.AddFault("weight files", Message(added));
  }
}

absl::Status TensorStore::AddFiles(Findings& findings) {
  ASSIGN_OR_RETURN(const FileNames present, ListFolder(folder_));
  ASSIGN_OR_RETURN(const WeightFiles chosen, ChooseWeightFiles(present, folder_));
  ReportUnchosen(present, chosen, findings);

  Tally tally;
  for (const std::string& name : chosen.names) {
    const auto indexed = chosen.tensors_by_file.find(name);
    const TensorNames* live = indexed == chosen.tensors_by_file.end() ? nullptr : &indexed->second;
    if (const absl::Status added = AddFile(name, live, tally, findings); !added.ok()) {
      ReportUnreadable(name, added, live == nullptr ? 0 : live->size(), findings);
    }
    RETURN_IF_ERROR(CheckTotalHeaderBytes(tally.header_bytes));
  }
  SettleUnlisted(tally, findings);
  DropWrapperNames(tensors_, findings);
  return absl::OkStatus();
}

absl::Status TensorStore::AddFile(const std::string& name, const TensorNames* live, Tally& tally,
                                  Findings& findings) {
  ASSIGN_OR_RETURN(const OpenFile file, OpenFile::Open(folder_ / name, O_RDONLY));
  tally.header_bytes += FindSafetensorsData(file).value_or(0);
  ASSIGN_OR_RETURN(TensorsByName found, ReadSafetensorsHeader(file));
  files_.push_back({.name = name, .version = file.version()});
  if (live != nullptr) tally.listed_tensors += live->size();

  // A file's tensors are mostly neighbours, so each goes right after the last.
  auto next = tensors_.end();
  while (!found.empty()) {
    TensorsByName::node_type tensor = found.extract(found.begin());
    tensor.mapped().file = static_cast<int>(files_.size()) - 1;
    if (live == nullptr || live->contains(tensor.key())) {
      next = Insert(std::move(tensor), next, findings);
    } else {
      tally.unlisted.push_back(std::move(tensor));
    }
  }
  return absl::OkStatus();
}

// An index that lists a tensor where there is none is older than its files. It then only chooses
// between copies.
void TensorStore::SettleUnlisted(Tally& tally, Findings& findings) {
  const bool is_outdated = tensors_.size() < tally.listed_tensors;
  const auto place_of = [&](const TensorsByName::node_type& tensor) {
    return fmt::format("{} in {}", Printable(tensor.key()),
                       Printable(files_[tensor.mapped().file].name));
  };
  std::vector<TensorsByName::node_type> wanted;
  for (TensorsByName::node_type& tensor : tally.unlisted) {
    if (is_outdated && !tensors_.contains(tensor.key())) {
      findings.AddWarning("outdated index",
                          fmt::format("the index lists tensors that its files lack, and not {}; "
                                      "the files are believed",
                                      place_of(tensor)));
      wanted.push_back(std::move(tensor));
    } else if (tensors_.contains(tensor.key())) {
      findings.AddWarning("second copy", fmt::format("{} is a second copy; the index is believed",
                                                     place_of(tensor)));
    } else {
      findings.AddNotice(
          "unlisted tensor",
          fmt::format("set aside {}: the index does not list it there", place_of(tensor)));
    }
  }
  for (auto& tensor : wanted) Insert(std::move(tensor), tensors_.end(), findings);
}

TensorsByName::iterator TensorStore::Insert(TensorsByName::node_type tensor,
                                            TensorsByName::iterator hint, Findings& findings) {
  const int file = tensor.mapped().file;
  const auto kept = tensors_.insert(hint, std::move(tensor));
  if (kept->second.file != file) {
    findings.AddFault(
        "repeated tensor",
        fmt::format("{}: expected one copy, found it in both {} and {}. Remove the stale file, "
                    "or restore model.safetensors.index.json",
                    Printable(kept->first), Printable(files_[kept->second.file].name),
                    Printable(files_[file].name)));
  }
  return std::next(kept);
}

absl::StatusOr<OpenFile> TensorStore::FileOf(const Tensor& tensor) const {
  const File& known = files_[tensor.file];
  ASSIGN_OR_RETURN(OpenFile file, OpenFile::Open(folder_ / known.name, O_RDONLY));
  if (file.version() == known.version) return file;
  return DataLoss("{} has changed since the model was opened. Start again to load the new file",
                  Printable(known.name));
}

absl::StatusOr<MappedBytes> TensorStore::Map(const Tensor& tensor) const {
  ASSIGN_OR_RETURN(const OpenFile file, FileOf(tensor));
  return file.Map(tensor.offset, tensor.bytes);
}

absl::Status TensorStore::Read(const Tensor& tensor, Region region,
                               std::span<std::byte> out) const {
  const uint64_t run_bytes = out.size() / region.runs;
  CONCLAVE_CHECK(region.offset + (region.runs - 1) * region.stride + run_bytes <= tensor.bytes);

  ASSIGN_OR_RETURN(const OpenFile file, FileOf(tensor));
  for (uint64_t run = 0; run < region.runs; ++run) {
    RETURN_IF_ERROR(file.ReadAt(tensor.offset + region.offset + run * region.stride,
                                out.subspan(run * run_bytes, run_bytes)));
  }
  bytes_read_ += out.size();
  return absl::OkStatus();
}

}  // namespace conclave::checkpoint
