// Multiplies each head of a row, or each group of heads, by a matrix of its own.
#pragma once

#include "worker/layers/sublayer.h"

namespace conclave::worker {

struct HeadProjection {
  const kernels::Matrix* table = nullptr;  // in device memory
  int parts = 0;
  int inputs = 0;  // of each part
  int outputs = 0;

  // The parts are multiplied as if they were experts.
  void Queue(const PassContext& pass, kernels::Runs from, kernels::Runs to) const {
    const kernels::ScratchStack::Scope scope(pass.scratch);
    const int rows = pass.rows;
    const Rows sorted_in =
        pass.scratch.Activations("inputs, part by part", int64_t{rows} * parts, inputs);
    const Rows sorted_out =
        pass.scratch.Activations("outputs, part by part", sorted_in.count, outputs);
    const auto part_by_part = [&](Rows sorted) {
      return kernels::Runs{sorted.data, sorted.width, int64_t{rows} * sorted.width, sorted.type};
    };
    pass.device.latent().CopyRuns(from, {rows, parts, inputs}, part_by_part(sorted_in));
    pass.device.ProjectGroups(sorted_in, table,
                              {.experts = parts, .offsets = pass.part_offsets.For(parts, rows)},
                              sorted_out);
    pass.device.latent().CopyRuns(part_by_part(sorted_out), {rows, parts, outputs}, to);
  }
};

// The part of each head from `first_channel` on.
inline kernels::Runs HeadsOf(Rows rows, int head_size, int first_channel = 0) {
  return {rows.at(first_channel), rows.width, head_size, rows.type};
}

}  // namespace conclave::worker
