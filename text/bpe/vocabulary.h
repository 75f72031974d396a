#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "text/bpe/string_table.h"

namespace conclave::text::bpe {

// Spellings by id, and ids by spelling.
class Vocabulary {
 public:
  Vocabulary() = default;
  // `ids` has one entry for each spelling, in any order. It may leave gaps.
  Vocabulary(StringTable spellings, std::vector<int32_t> ids);

  std::optional<int32_t> Find(std::string_view spelling) const;
  // Empty for an id that is not there.
  std::string_view Spelling(int32_t id) const;

  int32_t count() const { return static_cast<int32_t>(ids_.size()); }
  // One more than the largest id.
  int32_t id_limit() const { return static_cast<int32_t>(entry_by_id_.size()); }

 private:
  static constexpr int32_t kNoEntry = -1;

  // The slot that holds `spelling`, or the free one where it belongs.
  size_t SlotOf(std::string_view spelling) const;

  StringTable spellings_;
  std::vector<int32_t> ids_;
  std::vector<int32_t> entry_by_id_;
  // An open-addressed index of the entries: four bytes a slot, where a map of views takes 25.
  std::vector<int32_t> slots_ = {kNoEntry};
};

}  // namespace conclave::text::bpe
