// Which library, if any, is for a layer's shapes and formats. A worker tries only those, and a
// device uses them if they were admitted.
#pragma once

#include <optional>

#include "base/cache_rows.h"
#include "kernels/cuda/libraries/flashinfer_gqa.h"
#include "kernels/cuda/libraries/flashinfer_mla.h"
#include "kernels/cuda/libraries/flashinfer_prefill.h"
#include "kernels/cuda/libraries/library.h"
#include "kernels/expert_format.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

// The library is given a bfloat16 copy of the context, in which a float16 cache would lose bits.
constexpr bool CanPrefill(int key_size, int value_size, Encoding cache) {
  return FlashInferHasPrefill(key_size, value_size) &&
         (cache == Encoding::kBfloat16 || cache == Encoding::kFloat8);
}

// The decode libraries count the tokens of all sequences' page tables together, in 32 bits. They
// also look a few tiles past a sequence's end.
constexpr bool CanAddress(int sequences, int64_t longest_context, int page_tokens) {
  constexpr int kOverhang = 1024;
  return sequences * RoundUp(longest_context, int64_t{page_tokens}) + kOverhang <= UINT32_MAX;
}

constexpr std::optional<Library> GqaDecoderFor(int heads, int kv_heads, int head_size,
                                               Encoding cache, int page_tokens) {
  if (!FlashInferHasGqa(heads, kv_heads, head_size)) return std::nullopt;
  if (cache == Encoding::kBfloat16) return Library::kGqaDecode;
  // In a longer page of FP8, a head's rows are not evenly spaced.
  if (cache == Encoding::kFloat8 && page_tokens == kPageTokenMultiple) {
    return Library::kFloat8GqaDecode;
  }
  return std::nullopt;
}

constexpr std::optional<Library> MlaDecoderFor(int heads, LatentRowFormat row, int latent_size) {
  if (!FlashInferHasMla(heads, row.width, latent_size)) return std::nullopt;
  if (row.encoding == Encoding::kBfloat16) return Library::kMlaDecode;
  if (row.encoding == Encoding::kFloat8 && row.wide_channels == kMlaRotarySize) {
    return Library::kFloat8MlaDecode;
  }
  return std::nullopt;
}

constexpr bool MultipliesInFloat8(ExpertFormat format) {
  return format == ExpertFormat::kBlockFloat8 || format == ExpertFormat::kMxfp4;
}

struct ExpertsLibrary {
  Library library;
  // It takes experts with more rows than this, on average. Up to a tile of rows, the own kernel's
  // one launch is set against three or four. Weights that are widened first need rows enough to
  // repay that, at 2.5 bytes of traffic for each as FP8 and 4.5 as bfloat16.
  int rows;
};

constexpr std::optional<ExpertsLibrary> LibraryFor(ExpertFormat format) {
  switch (format) {
    case ExpertFormat::kBlockFloat8:
      return ExpertsLibrary{Library::kFloat8Experts, 64};
    case ExpertFormat::kBfloat16:
      return ExpertsLibrary{Library::kBfloat16Experts, 64};
    case ExpertFormat::kMxfp4:
      return ExpertsLibrary{Library::kMxfp4Experts, 192};
    case ExpertFormat::kFourBit:
      return ExpertsLibrary{Library::kFourBitExperts, 384};
    case ExpertFormat::kOther:
      break;
  }
  return std::nullopt;
}

}  // namespace conclave::kernels::cuda
