#include "model/families.h"

#include <vector>

#include "model/makers/makers.h"

namespace conclave::model {

std::span<const Family> AllFamilies() {
  static const std::vector<Family> all = [] {
    std::vector<Family> families;
    for (const std::span<const Family> some :
         {QwenFamilies(), DeepseekFamilies(), GlmFamilies(), GemmaFamilies(), OtherFamilies()}) {
      families.insert(families.end(), some.begin(), some.end());
    }
    return families;
  }();
  return all;
}

}  // namespace conclave::model
