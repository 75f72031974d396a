// Times whole decode steps of one rank of a group, alone on a card. bench/gpu_rank.py runs it, and
// gives the method.
//
//   kernel_bench rank FOLDER RANKS CACHE_TYPE libraries|deterministic CONTEXT STEPS STREAMS...
//
// It prints a line of JSON for each number of streams. It is a part of kernel_bench because each
// program in the bundle of scripts/gpu-check brings another copy of the kernels.
#pragma once

namespace conclave::worker {

// main must call this first. It does not return in such a run, nor in a library's trial.
void BenchRankIfAsked(int argc, char** argv);

}  // namespace conclave::worker
