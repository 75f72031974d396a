#include <cstddef>
#include <cstring>
#include <span>

#include "kernels/cpu/sampling.h"
#include "kernels/slot_passes.h"

namespace conclave::kernels::cpu {

void CpuSampling::BeginPass(const PlannedStep& step, int pass, const int32_t* drawn,
                            const PassInputs& inputs) {
  for (int index = 0; index < step.sequence_count; ++index) {
    SequencePasses(step, index, inputs).Begin(pass, drawn, {});
  }
  PadPass(step, pass, inputs, {});
}

void CpuSampling::EndPass(const PlannedStep& step, int pass, const int32_t* drawn,
                          const PassInputs& inputs) {
  for (int index = 0; index < step.sequence_count; ++index) {
    SequencePasses(step, index, inputs).End(pass, drawn);
  }
}

void CpuSampling::ZeroWords(void* words, int count) {
  if (count > 0) std::memset(words, 0, count * sizeof(uint32_t));
}

void CpuSampling::PatchWords(const WordPatch* patches, int count, PatchRule rule, void* words) {
  for (const auto& [index, value] : std::span(patches, count)) {
    uint32_t* word = static_cast<uint32_t*>(words) + index;
    switch (rule) {
      case PatchRule::kSet:  // the word may be a float
        std::memcpy(word, &value, sizeof(value));
        break;
      case PatchRule::kOr:
        *word |= value;
        break;
      case PatchRule::kAdd:
        *word += value;
        break;
    }
  }
}

}  // namespace conclave::kernels::cpu
