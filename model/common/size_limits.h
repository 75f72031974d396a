// What a config's sizes may be: far above any real model's, and low enough that no product of them
// overflows.
#pragma once

#include <cstdint>

#include "model/common/config.h"

namespace conclave::model {

inline constexpr Range kLayers = {1, 4096};
inline constexpr Range kLayerNumbers = {0, kLayers.max};
inline constexpr Range kHeads = {1, 4096};
inline constexpr Range kHeadSizes = {2, 4096};
inline constexpr Range kWidths = {1, 1 << 20};
inline constexpr Range kVocabularySizes = {1, 1 << 24};
inline constexpr Range kPositions = {1, 1 << 30};
inline constexpr Range kRanks = {1, 1 << 16};
inline constexpr Range kStreams = {1, 8};
inline constexpr Range kRatios = {1, 1024};
inline constexpr Range kTaps = {1, 8};
inline constexpr Range kNgramLengths = {2, 8};
inline constexpr Range kDsparkRows = {1, 5};
// Of all the heads of one linear attention layer together.
inline constexpr int64_t kMaxStateValues = 1 << 24;
inline constexpr int kMaxRouterTableEntries = 1 << 26;
inline constexpr int kMaxExpertsInAllLayers = 1 << 20;

}  // namespace conclave::model
