// The families of each maker. docs/adding-a-family.md says how to write one.
#pragma once

#include <span>

#include "model/common/family.h"

namespace conclave::model {

std::span<const Family> QwenFamilies();
std::span<const Family> DeepseekFamilies();
std::span<const Family> GlmFamilies();
std::span<const Family> GemmaFamilies();
std::span<const Family> OtherFamilies();

}  // namespace conclave::model
