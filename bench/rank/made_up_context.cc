#include "bench/rank/made_up_context.h"

#include <algorithm>
#include <random>
#include <vector>

#include "base/status.h"

namespace conclave::worker {

// Any run of these bytes is an FP8, a bfloat16 or a float32 between 2^-7 and 2. Equal values would
// have V4's indexer choose the first entries, which lie together.
absl::Status MakeUpCache(Engine& engine) {
  std::vector<std::byte> bytes(size_t{4} << 20);
  std::minstd_rand random;
  std::ranges::generate(bytes, [&] { return static_cast<std::byte>(0x3C + random() % 4); });

  kernels::Device& device = engine.backend().device();
  const CacheLayout& layout = engine.cache_layout();
  for (const StoreLayout& store : layout.stores) {
    std::byte* const pages = engine.runner().cache().Find(store.layer, store.spec.role).pages;
    const size_t size = store.page_bytes * layout.pools[store.pool].pages;
    for (size_t done = 0; done < size; done += bytes.size()) {
      device.Upload(std::span(bytes).first(std::min(bytes.size(), size - done)), pages + done);
    }
  }
  return device.Synchronize();
}

absl::Status StartStreams(const MadeUpStreams& streams, Engine& engine) {
  Scheduler& scheduler = engine.scheduler();
  scheduler.AbortAll();
  PassResult first;
  for (int id = 0; id < streams.count; ++id) {
    control::Submit submit;
    submit.mutable_id()->set_request(id);
    submit.set_call(id);
    submit.mutable_tokens()->Resize(streams.context, 0);
    submit.set_prompt_length(streams.context);
    control::Decoding& decoding = *submit.mutable_decoding();
    decoding.set_max_tokens(streams.max_tokens);
    decoding.set_seed(id);
    decoding.set_temperature(1);
    decoding.set_top_p(1);
    decoding.set_repetition_penalty(1);
    scheduler.Add(submit);
    first.sampled_tokens.push_back(id % engine.model().vocabulary_size);
  }

  for (int draws = 0; draws == 0; scheduler.TakeReport()) {
    const StepPlan& plan = scheduler.Plan();
    if (std::ssize(plan.sequences) < streams.count) {
      return ResourceExhausted("only {} of {} streams fit at {} tokens", plan.sequences.size(),
                               streams.count, streams.context);
    }
    draws = plan.draws;
    scheduler.Commit(first);
  }
  // The device has seen none of those plans. After one that is abandoned, the next fills the slots.
  scheduler.Plan();
  return absl::OkStatus();
}

}  // namespace conclave::worker
