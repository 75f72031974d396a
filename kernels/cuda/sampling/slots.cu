#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/sampling/slots.h"
#include "kernels/slot_passes.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kItemThreads = 256;

LaunchShape ThreadPerItem(int items) {
  return {dim3(DivideRoundingUp(items, kItemThreads)), dim3(ThreadsFor(items, kItemThreads))};
}

// It may lie beyond the last one.
__device__ int ItemOfThread() {
  return static_cast<int>(blockIdx.x) * kItemThreads + ThreadIndex();
}

// A block for each sequence, and one more for the padding.
__global__ void BeginPassKernel(PlannedStep step, int pass, const int32_t* drawn,
                                PassInputs inputs) {
  const int index = static_cast<int>(blockIdx.x);
  const LoopShare share{ThreadIndex(), ThreadCount()};
  if (index == step.sequence_count) return PadPass(step, pass, inputs, share);
  SequencePasses(step, index, inputs).Begin(pass, drawn, share);
}

__global__ void EndPassKernel(PlannedStep step, int pass, const int32_t* drawn, PassInputs inputs) {
  const int index = ItemOfThread();
  if (index < step.sequence_count) SequencePasses(step, index, inputs).End(pass, drawn);
}

__global__ void ZeroWordsKernel(uint32_t* words, int count) {
  if (ItemOfThread() < count) words[ItemOfThread()] = 0;
}

__global__ void PatchWordsKernel(const WordPatch* patches, int count, PatchRule rule,
                                 uint32_t* words) {
  if (ItemOfThread() >= count) return;
  const WordPatch patch = patches[ItemOfThread()];
  if (rule == PatchRule::kSet) words[patch.index] = patch.value;
  if (rule == PatchRule::kOr) atomicOr(words + patch.index, patch.value);
  if (rule == PatchRule::kAdd) atomicAdd(words + patch.index, patch.value);
}

}  // namespace

void BeginPass(cudaStream_t stream, const PlannedStep& step, int pass, const int32_t* drawn,
               const PassInputs& inputs) {
  // Only a prompt's chunk has more rows than a warp has lanes.
  const int threads = ThreadsFor(step.rows - step.draws + 1, kItemThreads);
  Launch(BeginPassKernel, {dim3(step.sequence_count + 1), dim3(threads)}, stream, step, pass, drawn,
         inputs);
}

void EndPass(cudaStream_t stream, const PlannedStep& step, int pass, const int32_t* drawn,
             const PassInputs& inputs) {
  Launch(EndPassKernel, ThreadPerItem(step.sequence_count), stream, step, pass, drawn, inputs);
}

void ZeroWords(cudaStream_t stream, void* words, int count) {
  Launch(ZeroWordsKernel, ThreadPerItem(count), stream, static_cast<uint32_t*>(words), count);
}

void PatchWords(cudaStream_t stream, const WordPatch* patches, int count, PatchRule rule,
                void* words) {
  Launch(PatchWordsKernel, ThreadPerItem(count), stream, patches, count, rule,
         static_cast<uint32_t*>(words));
}

}  // namespace conclave::kernels::cuda
