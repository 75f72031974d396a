#include "worker/weights/host_tables.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "base/printable.h"
#include "base/status.h"
#include "text/engram_tokens.h"
#include "worker/host/host.h"
#include "worker/host/shared_copy.h"

namespace conclave::worker {
namespace {

// Advice may fail, which only costs time.
void Advise(const checkpoint::MappedBytes& bytes, int advice) {
  madvise(const_cast<std::byte*>(bytes.pages.get()), bytes.all().size(), advice);
}

// `name` is the same wherever the bytes are.
absl::Status MoveToSharedMemory(const std::string& name, checkpoint::MappedBytes& bytes) {
  if (bytes.size == 0) return absl::OkStatus();
  Advise(bytes, MADV_SEQUENTIAL);
  ASSIGN_OR_RETURN(std::shared_ptr<std::byte> copy,
                   SharedCopy(name, bytes.size, [&](std::span<std::byte> to) {
                     std::ranges::copy(bytes.all().subspan(bytes.offset), to.begin());
                     return absl::OkStatus();
                   }));
  bytes = {std::move(copy), 0, bytes.size};
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<kernels::HostTable> HostTables::Load(const checkpoint::Checkpoint& checkpoint,
                                                    const std::vector<model::WeightId>& parts,
                                                    kernels::Device& device,
                                                    kernels::Arena& memory) {
  const MatrixFormat format = checkpoint.Format(parts.front());
  const uint64_t wanted = checkpoint.folder().empty() ? 0 : checkpoint.host_table_bytes();
  const uint64_t host_bytes = HostMemoryBytes();
  const bool pins = device.kind() != "cpu";
  if (pins && wanted > host_bytes) {
    return ResourceExhausted(
        "a GPU needs all {} of the n-gram tables in host memory, and there are only {}",
        PrintableBytes(wanted), PrintableBytes(host_bytes));
  }
  // On a CPU, tables that would crowd out the rest are read a row at a time.
  const int advice = wanted <= host_bytes / 2 ? MADV_POPULATE_READ : MADV_RANDOM;
  const std::string source =
      fmt::format("{} {}", checkpoint.fingerprint(), checkpoint.folder().string());

  std::vector<kernels::TablePart> places;
  for (const model::WeightId& id : parts) {
    const MatrixFormat own = checkpoint.Format(id);
    const auto is_like_first = [&] {
      // One scale for a whole part is a group of its own height.
      Grouping group = own.group;
      if (own.row_groups() == 1 && format.row_groups() == 1) group.rows = format.group.rows;
      return group == format.group;
    };
    if (own.encoding != format.encoding || (own.is_quantized() && !is_like_first())) {
      return Unimplemented("the shards of layer {}'s n-gram table are not all stored alike",
                           id.layer);
    }
    ASSIGN_OR_RETURN(checkpoint::MappedTable table, checkpoint.MapTable(id));
    if (pins) {
      const std::string name = fmt::format("{} {} {}", source, id.layer, id.role);
      RETURN_IF_ERROR(MoveToSharedMemory(name + " values", table.values));
      RETURN_IF_ERROR(MoveToSharedMemory(name + " scales", table.scales));
    } else {
      Advise(table.values, advice);
      Advise(table.scales, advice);
    }
    kernels::TablePart& place = places.emplace_back();
    ASSIGN_OR_RETURN(place.values, Share(std::move(table.values), device));
    ASSIGN_OR_RETURN(place.scales, Share(std::move(table.scales), device));
  }
  ASSIGN_OR_RETURN(const kernels::TablePart* const list, memory.Copy(places));
  return kernels::HostTable{list, static_cast<int>(places.size()), format};
}

absl::StatusOr<const std::byte*> HostTables::Share(checkpoint::MappedBytes bytes,
                                                   kernels::Device& device) {
  if (bytes.size == 0) return nullptr;
  ASSIGN_OR_RETURN(kernels::DeviceMemory on_device, device.ShareHostMemory(bytes.all()));
  const std::byte* start = on_device.get() + bytes.offset;
  shared_.push_back({std::move(bytes), std::move(on_device)});
  return start;
}

absl::StatusOr<std::vector<int32_t>> ReadEngramIds(const checkpoint::Checkpoint& checkpoint) {
  const model::ModelDescription& model = checkpoint.model();
  std::vector<int32_t> ids;
  if (checkpoint.folder().empty()) {
    for (int token = 0; token < model.vocabulary_size; ++token)
      ids.push_back(token % model.engram_ids);
    return ids;
  }
  ASSIGN_OR_RETURN(const auto tokenizer,
                   text::Tokenizer::Load(checkpoint.folder() / "tokenizer.json"));
  ids = text::EngramTokenMap(*tokenizer);
  if (const int count = ids.empty() ? 0 : std::ranges::max(ids) + 1; count != model.engram_ids) {
    return FailedPrecondition(
        "tokenizer.json gives Engram {} distinct tokens, but engram_compressed_vocab_size is {}. "
        "Use the tokenizer that the model was released with",
        count, model.engram_ids);
  }
  // An embedding may have rows that are no token's.
  ids.resize(model.vocabulary_size, 0);
  return ids;
}

}  // namespace conclave::worker
