#include "worker/layers/ngram_embedding.h"

#include <array>

namespace conclave::worker {

NgramEmbedding::NgramEmbedding(const model::NgramEmbeddingSpec& spec, const LayerParts& parts)
    : lookup_{.ids = parts.weights.TakeAs<int32_t>({model::kEngramIds}),
              .padding_token = spec.padding_token,
              .restarts = spec.kind == model::NgramKind::kPerLayerEmbedding,
              .longest = spec.longest,
              .heads = spec.heads,
              .multipliers = parts.Values<int64_t>("ngram_multipliers"),
              .primes = parts.Values<int64_t>("ngram_primes"),
              .offsets = parts.Values<int64_t>("ngram_offsets"),
              .table = parts.weights.HostTableOf(parts.layer),
              .past = parts.Store("ngram_tokens")},
      keys_(parts.Projection("ngram_keys")),
      value_(parts.Projection("ngram_value")),
      gate_{.stream_weights = parts.Values("ngram_stream_weights"),
            .key_weights = parts.Values("ngram_key_weights"),
            .epsilon = parts.model.norm_epsilon},
      norm_(parts.Norm("ngram_norm")),
      convolution_{.weights = parts.Values("ngram_taps"),
                   .taps = spec.taps,
                   .dilation = spec.longest,
                   .past = parts.Store("ngram_values"),
                   .accumulates = true} {}

void NgramEmbedding::Queue(const PassContext& pass, Rows streams) const {
  const kernels::ScratchStack::Scope scope(pass.scratch);
  kernels::Device& device = pass.device;
  kernels::NgramLookup lookup = lookup_;
  lookup.tokens = pass.tokens;
  const Rows embeddings = pass.Activations("the embeddings of n-grams",
                                           lookup.rows_of_a_token() * lookup.table.format.columns);
  device.recurrent().LookUpNgrams(lookup, pass.batch, embeddings);

  kernels::NgramGate gate = gate_;
  gate.keys = pass.Activations("the keys of n-grams", streams.width);
  gate.values = pass.Activations("the values of n-grams", pass.residual.width);
  device.Project(embeddings, std::array{keys_.To(gate.keys), value_.To(gate.values)});
  if (convolution_.taps == 0) return device.gates().AddNgramValues(gate, streams, {});

  const Rows added = pass.Floats("what the streams took of n-grams", streams.width);
  device.gates().AddNgramValues(gate, streams, added);
  device.gates().NormAndGate(
      added, {.head_size = gate.values.width, .norm = norm_, .spans_row = true}, added);
  device.recurrent().Convolve(added, pass.batch, convolution_, streams);
}

void NgramEmbedding::AddShapes(kernels::SelfCheckShapes& shapes) const {
  shapes.has_gates = true;
  shapes.ngram_tables.push_back(lookup_.table.format);
}

}  // namespace conclave::worker
