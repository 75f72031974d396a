#include "worker/cache/cache_budget.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/printable.h"
#include "base/status.h"

namespace conclave::worker {

int64_t ContextLimit(const control::EngineSettings& settings, int model_max_positions) {
  return settings.max_model_len() > 0 ? settings.max_model_len() : model_max_positions;
}

absl::StatusOr<int64_t> ChooseCacheTokens(const control::EngineSettings& settings,
                                          int model_max_positions, const RankMemory& memory) {
  const int64_t block = settings.block_size();
  const int64_t required = RoundUp<int64_t>(settings.max_model_len(), block);
  const int64_t longest = RoundUp(ContextLimit(settings, model_max_positions), block);
  const uint64_t left = memory.share_bytes - std::min(memory.share_bytes, memory.weight_bytes);
  // The tables grow with the cache only until it holds the longest sequence.
  const uint64_t block_bytes = block * memory.bytes_per_token;
  const uint64_t table_blocks =
      std::min<uint64_t>(longest / block, left / (block_bytes + memory.table_bytes_per_block));
  int64_t room = static_cast<int64_t>(table_blocks) * block;
  if (room == longest) {
    room =
        static_cast<int64_t>((left - table_blocks * memory.table_bytes_per_block) / block_bytes) *
        block;
  }
  if (room == 0) {
    return ResourceExhausted(
        "the weights take {} on each rank with the activations, but this one has {} of memory",
        PrintableBytes(memory.weight_bytes), PrintableBytes(memory.share_bytes));
  }

  int64_t tokens = RoundUp(settings.kv_cache_tokens(), block);
  if (tokens == 0) {
    const auto allowed = static_cast<int64_t>(static_cast<double>(room) * memory.cache_fraction);
    tokens = std::min(allowed / block * block, longest * settings.max_num_seqs());
    tokens = std::max({tokens, required, block});
  }
  if (tokens > room) {
    return ResourceExhausted(
        "a KV cache of {} tokens takes {}, but the weights leave {} of {}; lower {} to at most {}",
        tokens, PrintableBytes(tokens * memory.bytes_per_token), PrintableBytes(left),
        PrintableBytes(memory.share_bytes),
        settings.kv_cache_tokens() > 0 ? "--kv-cache-tokens" : "--max-model-len", room);
  }
  if (tokens < required) {
    return InvalidArgument("--max-model-len {} does not fit in --kv-cache-tokens {}",
                           settings.max_model_len(), settings.kv_cache_tokens());
  }
  return tokens;
}

}  // namespace conclave::worker
