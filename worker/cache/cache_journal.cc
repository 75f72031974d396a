#include "worker/cache/cache_journal.h"

namespace conclave::worker {

CacheJournal::Change* CacheJournal::Latest(bool removed) {
  if (news_.device().empty()) return nullptr;
  Change& latest = *news_.mutable_device()->rbegin();
  return latest.removed() == removed ? &latest : nullptr;
}

void CacheJournal::OnStored(BlockId block, std::optional<BlockId> parent,
                            std::span<const int32_t> tokens) {
  const bool with_tokens = keeps_tokens_ && !tokens.empty();
  Change* change = Latest(/*removed=*/false);
  const bool continues = change != nullptr && change->tokens().empty() != with_tokens &&
                         (!with_tokens || *change->blocks().rbegin() == parent);
  if (!continues) {
    change = news_.add_device();
    if (with_tokens && parent) change->set_parent(*parent);
  }
  change->add_blocks(block);
  if (with_tokens) change->mutable_tokens()->Add(tokens.begin(), tokens.end());
}

void CacheJournal::OnRemoved(BlockId block) {
  Change* change = Latest(/*removed=*/true);
  if (change == nullptr) change = news_.add_device();
  change->set_removed(true);
  change->add_blocks(block);
}

void CacheJournal::TakeInto(control::CacheNews& news) {
  news.mutable_device()->Swap(news_.mutable_device());
}

}  // namespace conclave::worker
