#include "worker/weights/host_tables.h"

#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "text/engram_tokens.h"
#include "worker/host/host.h"

namespace conclave::worker {

absl::StatusOr<kernels::HostTable> HostTables::Load(const checkpoint::Checkpoint& checkpoint,
                                                    const std::vector<model::WeightId>& parts,
                                                    kernels::Device& device,
                                                    kernels::Arena& memory) {
  const MatrixFormat format = checkpoint.Format(parts.front());
  const bool fits_memory = checkpoint.host_table_bytes() <= HostMemoryBytes() / 2;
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
    kernels::TablePart& place = places.emplace_back();
    ASSIGN_OR_RETURN(place.values, Share(std::move(table.values), fits_memory, device));
    ASSIGN_OR_RETURN(place.scales, Share(std::move(table.scales), fits_memory, device));
  }
  ASSIGN_OR_RETURN(const kernels::TablePart* const list, memory.Copy(places));
  return kernels::HostTable{list, static_cast<int>(places.size()), format};
}

absl::StatusOr<const std::byte*> HostTables::Share(checkpoint::MappedBytes bytes, bool fits_memory,
                                                   kernels::Device& device) {
  if (bytes.size == 0) return nullptr;
  // A table that does not fit is read a row at a time. Either advice may fail, and only costs time.
  madvise(const_cast<std::byte*>(bytes.pages.get()), bytes.all().size(),
          fits_memory ? MADV_POPULATE_READ : MADV_RANDOM);
  absl::StatusOr<kernels::DeviceMemory> on_device = device.ShareHostMemory(bytes.all());
  RETURN_IF_ERROR(WithContext(on_device.status(), "the n-gram tables must fit in host memory"));
  const std::byte* start = on_device->get() + bytes.offset;
  shared_.push_back({std::move(bytes), *std::move(on_device)});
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
