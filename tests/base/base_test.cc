#include <cmath>
#include <string>

#include <gtest/gtest.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/narrow_float.h"
#include "base/printable.h"
#include "tests/decoded_matrix.h"
#include "tests/status_expectations.h"
#include "tests/temporary_folder.h"

namespace conclave {
namespace {

TEST(NarrowFloat, Float16FollowsItsDefinition) {
  for (uint16_t bits = 0; bits < 0x7C00; ++bits) {
    const int exponent = bits >> 10;
    const float fraction = static_cast<float>(bits & 0x3FF) / 1024;
    const float value =
        exponent == 0 ? std::ldexp(fraction, -14) : std::ldexp(1 + fraction, exponent - 15);
    ASSERT_EQ(Float16ToFloat(bits), value);
    ASSERT_EQ(Float16ToFloat(bits | 0x8000), -value);
    ASSERT_EQ(FloatToFloat16(value), bits);
  }
  EXPECT_EQ(FloatToFloat16(-1e6F), 0xFC00);
  EXPECT_TRUE(std::isnan(Float16ToFloat(FloatToFloat16(NAN))));
}

TEST(NarrowFloat, TiesRoundToEven) {
  for (uint16_t bits = 0; bits < 0x7BFF; ++bits) {
    const int even = bits + (bits & 1);
    ASSERT_EQ(FloatToFloat16((Float16ToFloat(bits) + Float16ToFloat(bits + 1)) / 2), even);
    ASSERT_EQ(FloatToBfloat16((Bfloat16ToFloat(bits) + Bfloat16ToFloat(bits + 1)) / 2), even);
  }
}

TEST(NarrowFloat, Float8RoundsToNearestEvenAndSaturates) {
  for (uint8_t bits = 0; bits < 0x7E; ++bits) {
    const float value = kernels::reference::E4M3(bits);
    const float tie = (value + kernels::reference::E4M3(bits + 1)) / 2;
    ASSERT_EQ(FloatToFloat8(value), bits);
    ASSERT_EQ(FloatToFloat8(-value), bits | 0x80);
    ASSERT_EQ(FloatToFloat8(std::nextafter(tie, 0.0F)), bits);
    ASSERT_EQ(FloatToFloat8(tie), bits + (bits & 1));
    ASSERT_EQ(FloatToFloat8(std::nextafter(tie, INFINITY)), bits + 1);
  }
  EXPECT_EQ(kernels::reference::E4M3(FloatToFloat8(2000)), 448);
  EXPECT_EQ(kernels::reference::E4M3(FloatToFloat8(-INFINITY)), -448);
  EXPECT_EQ(FloatToFloat8(NAN), 0x7F);
}

TEST(Printable, EscapesControlsAndBrokenBytes) {
  EXPECT_EQ(Printable("é\n\x1b[0m\xff"), "é\\x0a\\x1b[0m\\xff");
  EXPECT_EQ(Printable("ééé", 3), "éé...");
}

TEST(Json, RefusesWhatIsTooDeepOrTooWide) {
  EXPECT_TRUE(FailsWith(ParseJson(std::string(200000, '[')), "nested"));
  EXPECT_TRUE(IsOk(ParseJson("[\"\\\"" + std::string(1000, '[') + "\"]")));

  std::string wide = "{\"\":0";
  for (int key = 0; key < kMaxOrderedJsonKeys; ++key) wide += fmt::format(",\"{}\":0", key);
  EXPECT_TRUE(FailsWith(ParseOrderedJson(wide + "}"), "keys"));
  EXPECT_TRUE(IsOk(ParseJson(wide + "}")));

  std::string many = "[0";
  for (int copy = 0; copy < 7; ++copy) many += "," + wide.substr(0, wide.rfind(',')) + "}";
  EXPECT_TRUE(FailsWith(ParseOrderedJson(many + "]"), "keys"));
}

TEST(Json, ReadsWhatPythonOnWindowsWrites) {
  const TemporaryFolder folder;
  const absl::StatusOr<Json> value = ReadJsonObject(
      folder.Write("a.json", "\xEF\xBB\xBF{\"a\": [-Infinity, NaN, -1],\r\n\"b\": \"NaN\"}"));
  ASSERT_TRUE(IsOk(value));
  EXPECT_EQ(value->dump(), R"({"a":[null,null,-1],"b":"NaN"})");
}

TEST(Json, ErrorsNameTheFileAndTheLine) {
  const TemporaryFolder folder;
  const auto broken = ReadJsonObject(folder.Write("a.json", "{\"a\": 1\n\"b\": 2}"));
  EXPECT_TRUE(FailsWith(broken, "a.json: invalid JSON: parse error at line 2"));
  EXPECT_TRUE(absl::IsNotFound(ReadJsonObject(folder.path() / "absent.json").status()));
}

}  // namespace
}  // namespace conclave
