// SamplingOperations on the CPU, private to this folder.
#pragma once

#include "kernels/cpu/thread_pool.h"
#include "kernels/sampling_operations.h"

namespace conclave::kernels::cpu {

class CpuSampling final : public SamplingOperations {
 public:
  explicit CpuSampling(ThreadPool& pool) : pool_(pool) {}

  // sampling.cc
  void Sample(Rows logits, const SamplingRow* rows, const int32_t* assumed,
              int32_t* tokens) override;
  void Score(Rows logits, const int32_t* tokens, int top, TokenScore* out) override;

  // sampling_slots.cc
  void BeginPass(const PlannedStep& step, int pass, const int32_t* drawn,
                 const PassInputs& inputs) override;
  void EndPass(const PlannedStep& step, int pass, const int32_t* drawn,
               const PassInputs& inputs) override;
  void ZeroWords(void* words, int count) override;
  void PatchWords(const WordPatch* patches, int count, PatchRule rule, void* words) override;

 private:
  ThreadPool& pool_;
};

}  // namespace conclave::kernels::cpu
