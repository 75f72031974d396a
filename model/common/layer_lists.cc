#include "model/common/layer_lists.h"

#include <algorithm>
#include <bit>
#include <functional>

#include <fmt/format.h>

namespace conclave::model {

std::vector<std::string> ReadLayerList(const Config& config, std::string_view key, int layers,
                                       std::initializer_list<std::string_view> known,
                                       absl::FunctionRef<std::string_view(int)> implied) {
  std::vector<std::string> words = config.Texts(key);
  const auto is_known = [&](const std::string& word) {
    return std::ranges::find(known, word) != known.end();
  };
  if (!std::ranges::all_of(words, is_known)) {
    config.Refuse(key, fmt::format("only {}", fmt::join(known, ", ")));
    words.clear();
  } else if (!words.empty() && std::ssize(words) < layers) {
    config.Reject(key, fmt::format("an entry for each of {} layers", layers));
  }
  for (auto layer = static_cast<int>(words.size()); layer < layers; ++layer) {
    words.emplace_back(implied(layer));
  }
  words.resize(layers);
  return words;
}

std::vector<int> ReadLayerNumbers(const Config& config, std::string_view key, int layers,
                                  int first) {
  std::vector<int> numbers =
      config.Integers(key, {static_cast<double>(first), static_cast<double>(first + layers - 1)});
  if (std::ranges::adjacent_find(numbers, std::greater_equal()) != numbers.end()) {
    config.Reject(key, "distinct layers in rising order");
    return {};
  }
  for (int& number : numbers) number -= first;
  return numbers;
}

int ReadPowerOfTwo(const Config& config, std::string_view key, Range range, int fallback) {
  const int value = config.Integer(key, range, fallback);
  if (std::has_single_bit(static_cast<unsigned>(value))) return value;
  config.Refuse(key, "a power of two");
  return fallback;
}

}  // namespace conclave::model
