// The input is the config.json, and the generation_config.json too, of a small Qwen3-MoE's tensors.

#include <memory>

#include "checkpoint/checkpoint.h"
#include "tests/checkpoint/draft_checkpoint.h"
#include "tests/fuzz/fuzz_target.h"

namespace conclave {
namespace {

void Fuzz(std::string_view input) {
  static const std::unique_ptr<checkpoint::DraftCheckpoint> draft = [] {
    auto written = std::make_unique<checkpoint::DraftCheckpoint>();
    written->Write();
    return written;
  }();
  draft->folder.Write("config.json", input);
  draft->folder.Write("generation_config.json", input);
  const absl::StatusOr<std::unique_ptr<checkpoint::Checkpoint>> opened = draft->Open();
  if (!Accepted(opened.status())) return;

  const model::ModelDescription& model = (*opened)->model();
  for (const model::LayerSpec& layer : model.layers) {
    if (const auto* gqa = std::get_if<model::GqaSpec>(&layer.attention)) {
      CONCLAVE_CHECK(gqa->heads % gqa->kv_heads == 0);
      const model::RopeSpec& rope = model.ropes.at(gqa->rope);
      CONCLAVE_CHECK(2 * std::ssize(rope.inverse_frequencies) <= gqa->head_size);
    }
    CONCLAVE_CHECK(layer.moe() == nullptr ||
                   layer.moe()->experts_per_token <= layer.moe()->experts);
  }
}

}  // namespace
}  // namespace conclave

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  conclave::Fuzz(conclave::AsText(data, size));
  return 0;
}
