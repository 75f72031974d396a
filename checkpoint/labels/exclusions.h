// Matches modules against a config's list of those that are not quantized.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace re2 {
class RE2;
}

namespace conclave::checkpoint {

// Quantizers disagree on whether "gate" covers "gate_proj", so there are two questions. Matching
// takes linear time whatever the patterns are. If one of them is beyond that, as a look-ahead is,
// then every module may be covered and none surely is.
class Exclusions {
 public:
  // Entries are as in QuantizationLabels::exclusions.
  explicit Exclusions(std::span<const std::string> entries);
  ~Exclusions();

  // By every quantizer's reading.
  bool Cover(std::string_view module) const;
  // By some quantizer's reading.
  bool MayCover(std::string_view module) const;

 private:
  std::unique_ptr<re2::RE2> strict_;
  std::unique_ptr<re2::RE2> loose_;
};

}  // namespace conclave::checkpoint
