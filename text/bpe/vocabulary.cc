#include "text/bpe/vocabulary.h"

#include <bit>
#include <functional>
#include <utility>

namespace conclave::text::bpe {

Vocabulary::Vocabulary(StringTable spellings, std::vector<int32_t> ids)
    : spellings_(std::move(spellings)),
      ids_(std::move(ids)),
      slots_(std::bit_ceil(2 * ids_.size()), kNoEntry) {
  for (int32_t entry = 0; entry < count(); ++entry) {
    slots_[SlotOf(spellings_[entry])] = entry;
    if (ids_[entry] >= id_limit()) entry_by_id_.resize(ids_[entry] + 1, kNoEntry);
    entry_by_id_[ids_[entry]] = entry;
  }
}

size_t Vocabulary::SlotOf(std::string_view spelling) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = std::hash<std::string_view>()(spelling) & mask;
  while (slots_[slot] != kNoEntry && spellings_[slots_[slot]] != spelling) slot = (slot + 1) & mask;
  return slot;
}

std::optional<int32_t> Vocabulary::Find(std::string_view spelling) const {
  const int32_t entry = slots_[SlotOf(spelling)];
  return entry == kNoEntry ? std::nullopt : std::optional(ids_[entry]);
}

std::string_view Vocabulary::Spelling(int32_t id) const {
  if (id < 0 || id >= id_limit() || entry_by_id_[id] == kNoEntry) return {};
  return spellings_[entry_by_id_[id]];
}

}  // namespace conclave::text::bpe
