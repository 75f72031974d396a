// The launches behind GateOperations, whose header has their contracts.
#pragma once

#include <cuda_runtime_api.h>

#include "kernels/gate_operations.h"

namespace conclave::kernels::cuda {

void NormAndGate(cudaStream_t stream, Rows in, const HeadNorm& norm, Rows out);
void MapValues(cudaStream_t stream, Rows rows, ValueMap map);
void GatherChannels(cudaStream_t stream, Runs from, RunCounts counts, ChannelSources channels,
                    Runs to);
void AddNgramValues(cudaStream_t stream, const NgramGate& gate, Rows streams, Rows added);
void ReadGatedStreams(cudaStream_t stream, const GatedStreams& streams, Rows returns, Rows out);

}  // namespace conclave::kernels::cuda
