// Gathers the embeddings of hashed n-grams. The time goes to waiting for memory.
#include "kernels/cpu/attention/latent_rows.h"
#include "kernels/cpu/operations.h"
#include "kernels/ngram_rows.h"

namespace conclave::kernels::cpu {

void CpuDevice::LookUpNgrams(const NgramLookup& lookup, SequenceBatch batch, Rows out) {
  ZeroPadding(batch, out);
  const int width = lookup.table.format.columns;
  ForEachLiveRow(pool_, batch, int64_t{16} * out.width, [&](const LiveRow& row) {
    const auto token_at = [&](int position) {
      return position >= row.sequence.first_position
                 ? lookup.tokens[row.index + position - row.position]
                 : static_cast<int32_t>(*FindFloats(lookup.past, row.sequence, position));
    };
    float* next = out.row(row.index);
    for (int index = 0; index < lookup.rows_of_a_token(); ++index) {
      const TableRow values(lookup.table, FindNgramRow(lookup, row.position, index, token_at));
      for (int column = 0; column < width; ++column) *next++ = values[column];
    }
    if (float* kept = FindFloats(lookup.past, row.sequence, row.position)) {
      *kept = static_cast<float>(lookup.tokens[row.index]);
    }
  });
}

}  // namespace conclave::kernels::cpu
