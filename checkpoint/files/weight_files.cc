#include "checkpoint/files/weight_files.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <system_error>

#include <absl/strings/cord.h>

#include "base/json_scan.h"
#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/files/config_file.h"

namespace conclave::checkpoint {
namespace {

constexpr std::string_view kStandardIndex = "model.safetensors.index.json";
constexpr std::string_view kSingleFile = "model.safetensors";
constexpr std::string_view kIndexEnding = ".safetensors.index.json";
constexpr std::string_view kAdapterConfig = "adapter_config.json";
constexpr std::string_view kAdapterFile = "adapter_model.safetensors";
constexpr const char* kAmbiguityKey = "conclave/ambiguous-files";
constexpr size_t kMaxFiles = 100'000;  // as many as shards' names can number

std::string ShardName(int number, int count) {
  return fmt::format("model-{:05}-of-{:05}.safetensors", number, count);
}

// The M of model-0000N-of-0000M.safetensors.
std::optional<int> ShardCount(std::string_view name) {
  if (name.size() != ShardName(0, 0).size()) return std::nullopt;
  const auto number_at = [&](size_t at) {
    int number = 0;
    std::from_chars(name.data() + at, name.data() + at + 5, number);
    return number;
  };
  const int count = number_at(std::string_view("model-00000-of-").size());
  if (name != ShardName(number_at(std::string_view("model-").size()), count)) return std::nullopt;
  return count;
}

// The first of each set of shards under transformers' own names, by the number in the set.
std::map<int, std::string> ShardSets(const FileNames& present) {
  std::map<int, std::string> sets;
  for (const std::string& name : present) {
    if (const int count = ShardCount(name).value_or(0); count > 0) sets.try_emplace(count, name);
  }
  return sets;
}

// A whole set, with any shards that are absent. Some writers count from 0, and of those some give
// the last number in place of the count.
FileNames Shards(const FileNames& present, int count) {
  FileNames shards;
  const int first = present.contains(ShardName(0, count)) ? 0 : 1;
  for (int i = 0; i < count; ++i) shards.insert(ShardName(first + i, count));
  if (present.contains(ShardName(count, count))) shards.insert(ShardName(count, count));
  return shards;
}

bool HasStandardFiles(const FileNames& present) {
  return present.contains(kSingleFile) || !ShardSets(present).empty();
}

FileNames TopFilesEndingIn(const FileNames& present, std::string_view ending) {
  FileNames found;
  for (const std::string& name : present) {
    // macOS leaves a hidden "._" twin beside each file that it copies.
    if (name.ends_with(ending) && !name.starts_with('.') && name.find('/') == std::string::npos) {
      found.insert(name);
    }
  }
  return found;
}

absl::Status AddToIndex(const JsonEvent& entry, WeightFiles& files) {
  const bool is_text = entry.kind == JsonEvent::Kind::kString;
  auto file = files.tensors_by_file.find(entry.text);
  if (!is_text || (file == files.tensors_by_file.end() && !StaysInsideFolder(entry.text))) {
    return InvalidArgument(
        "expected a file inside the model's folder for {}, found {}. Correct the index",
        Printable(entry.key), is_text ? fmt::format("\"{}\"", Printable(entry.text)) : entry.text);
  }
  if (file == files.tensors_by_file.end()) {
    if (files.names.size() == kMaxFiles) {
      return InvalidArgument("expected at most {} files, found more. Correct the index", kMaxFiles);
    }
    file = files.tensors_by_file.try_emplace(*files.names.emplace(entry.text).first).first;
  }
  file->second.emplace(entry.key);
  return absl::OkStatus();
}

absl::StatusOr<WeightFiles> ReadIndex(const std::filesystem::path& path) {
  WeightFiles files;
  bool is_in_map = false;
  RETURN_IF_ERROR(ScanJsonObject(path, [&](const JsonEvent& event) {
    if (event.depth == 1) {
      is_in_map = event.key == "weight_map" && event.kind == JsonEvent::Kind::kObject;
    }
    return is_in_map && event.depth == 2 ? AddToIndex(event, files) : absl::OkStatus();
  }));
  if (!files.names.empty()) return files;
  return InvalidArgument(
      "{}: expected a weight_map from tensors to files, found none. Download the file again",
      Printable(path.filename().string()));
}

absl::Status Ambiguous(absl::Status error) {
  error.SetPayload(kAmbiguityKey, absl::Cord());
  return error;
}

absl::Status TwoModels(std::string_view one, std::string_view other) {
  return Ambiguous(InvalidArgument(
      "expected one model's weights, found both {} and {}. Remove the stale files, or name the "
      "file or index to use as transformers_weights in config.json",
      Printable(one), Printable(other)));
}

// transformers applies such an adapter, and vLLM does not.
absl::Status CheckNoAdapter(const FileNames& present) {
  if (!present.contains(kAdapterConfig)) return absl::OkStatus();
  for (const std::string_view name : {kAdapterFile, std::string_view("adapter_model.bin")}) {
    if (!present.contains(name)) continue;
    return Ambiguous(InvalidArgument(
        "expected a model without an adapter, found {} and {}. Merge the adapter, as PEFT's "
        "merge_and_unload does. If it is merged already, or not wanted, remove those two files",
        kAdapterConfig, name));
  }
  return absl::OkStatus();
}

// Other weights are no substitute for the named ones, and transformers takes none.
absl::StatusOr<WeightFiles> ChooseNamed(const std::string& name, const FileNames& present,
                                        const std::filesystem::path& folder) {
  const bool is_index = name.ends_with(kIndexEnding);
  std::error_code error;
  if (!StaysInsideFolder(name) || !(is_index || name.ends_with(".safetensors")) ||
      !(present.contains(name) || std::filesystem::exists(folder / name, error))) {
    return Ambiguous(InvalidArgument(
        "config.json: transformers_weights: expected one of the model's safetensors files or "
        "indexes, found \"{}\". Add that file, or remove the setting",
        Printable(name)));
  }
  if (is_index) return ReadIndex(folder / name);
  return WeightFiles{.names = {name}};
}

// There must be some.
absl::StatusOr<WeightFiles> ChooseStandardFiles(const FileNames& present) {
  const std::map<int, std::string> sets = ShardSets(present);
  if (sets.size() > 1) return TwoModels(sets.begin()->second, sets.rbegin()->second);
  const WeightFiles single = {.names = {std::string(kSingleFile)}};
  if (sets.empty()) return single;
  const FileNames shards = Shards(present, sets.begin()->first);
  if (!present.contains(kSingleFile)) return WeightFiles{.names = shards};
  if (std::ranges::includes(present, shards)) return TwoModels(kSingleFile, *shards.begin());
  return single;
}

// transformers takes model.safetensors before an index, and vLLM the index. Saving a model over
// another can leave either one stale.
absl::StatusOr<WeightFiles> ChooseByIndex(const std::string& index, const FileNames& present,
                                          const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(WeightFiles indexed, ReadIndex(folder / index));
  const auto exists = [&](const std::string& name) {
    std::error_code error;
    return present.contains(name) || std::filesystem::exists(folder / name, error);
  };
  const bool has_rival = present.contains(kSingleFile) && !indexed.names.contains(kSingleFile);
  if (has_rival && std::ranges::all_of(indexed.names, exists)) return TwoModels(kSingleFile, index);
  if (!HasStandardFiles(present) || (!has_rival && std::ranges::any_of(indexed.names, exists))) {
    return indexed;
  }
  ASSIGN_OR_RETURN(WeightFiles standard, ChooseStandardFiles(present));
  standard.stale_index = index;
  return standard;
}

absl::Status NoWeights(const FileNames& present) {
  if (present.contains(kAdapterFile)) {
    return InvalidArgument(
        "expected a model's weights, found only an adapter. Merge it into its base model");
  }
  for (const std::string_view ending : {".bin", ".pth", ".pt", ".gguf"}) {
    const FileNames others = TopFilesEndingIn(present, ending);
    if (others.empty()) continue;
    return InvalidArgument(
        "expected weights in .safetensors files, found {}. Use a safetensors copy of the model",
        Printable(*others.begin()));
  }
  return InvalidArgument("expected weights in .safetensors files, found none. Download them");
}

}  // namespace

bool StaysInsideFolder(std::string_view name) {
  if (name.empty() || name.starts_with('/') || name.find('\0') != std::string_view::npos) {
    return false;
  }
  return fmt::format("/{}/", name).find("/../") == std::string::npos;
}

absl::StatusOr<FileNames> ListFolder(const std::filesystem::path& folder) {
  FileNames names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    names.insert(entry->path().filename().string());
  }
  if (error) {
    return NotFound("cannot read the folder {}: {}", Printable(folder.string()), error.message());
  }
  return names;
}

std::string NamedWeights(const std::filesystem::path& folder) {
  Findings unused;
  const absl::StatusOr<model::Config> config = ReadConfig(folder / "config.json", unused);
  return config.ok() ? config->Text("transformers_weights").value_or("") : "";
}

std::string ChooseIndex(const FileNames& present) {
  if (present.contains(kStandardIndex)) return std::string(kStandardIndex);
  const FileNames others = TopFilesEndingIn(present, kIndexEnding);
  return others.size() == 1 && !HasStandardFiles(present) ? *others.begin() : "";
}

absl::StatusOr<WeightFiles> ChooseWeightFiles(const FileNames& present,
                                              const std::filesystem::path& folder) {
  RETURN_IF_ERROR(CheckNoAdapter(present));
  if (const std::string named = NamedWeights(folder); !named.empty()) {
    return ChooseNamed(named, present, folder);
  }
  if (const std::string index = ChooseIndex(present); !index.empty()) {
    return ChooseByIndex(index, present, folder);
  }
  if (HasStandardFiles(present)) return ChooseStandardFiles(present);
  if (const FileNames indexes = TopFilesEndingIn(present, kIndexEnding); indexes.size() > 1) {
    return TwoModels(*indexes.begin(), *indexes.rbegin());
  }
  FileNames others = TopFilesEndingIn(present, ".safetensors");
  others.erase(std::string(kAdapterFile));
  if (others.empty()) return NoWeights(present);
  return WeightFiles{.names = others};
}

bool IsAmbiguity(const absl::Status& error) { return error.GetPayload(kAmbiguityKey).has_value(); }

void WarnOfSpareFiles(const FileNames& present, const FileNames& chosen, Findings& findings) {
  FileNames spare = TopFilesEndingIn(present, ".safetensors");
  for (const std::string& name : TopFilesEndingIn(present, ".bin")) {
    if (name.starts_with("pytorch_model") || name.starts_with("adapter_model")) spare.insert(name);
  }
  const std::string source =
      fmt::format("{}{}", Printable(*chosen.begin()), chosen.size() > 1 ? " and its siblings" : "");
  for (const std::string& name : spare) {
    if (chosen.contains(name)) continue;
    findings.AddWarning(
        name.starts_with("adapter_") ? "spare adapter" : "spare file",
        fmt::format("{} is not used, though it may hold other weights; the model is read from {}",
                    Printable(name), source));
  }
}

}  // namespace conclave::checkpoint
