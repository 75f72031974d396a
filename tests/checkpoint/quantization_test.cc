// Quantized checkpoints whose labels are wrong, and those that are broken.

#include <algorithm>
#include <random>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "tests/checkpoint/integer_layouts.h"
#include "tests/status_expectations.h"

namespace conclave::checkpoint {
namespace {

constexpr uint64_t kHidden = 128;
constexpr uint64_t kWidth = 64;
const std::string kModule = "model.layers.1.mlp.experts.2.up_proj";
const model::WeightId kWeight = {model::kUp, 1, 2};

class QuantizationTest : public testing::Test {
 protected:
  // Packs every expert, in groups of 32.
  void Quantize(std::string_view layout_name, std::string_view labels = "null") {
    const IntegerLayout& layout = FindLayout(layout_name);
    std::mt19937 random;
    for (const auto& [name, tensor] : DraftTensors(draft_.tensors)) {
      if (name.find(".experts.") == std::string::npos) continue;
      draft_.tensors.erase(name);
      const Grid grid(layout, tensor.shape[0], tensor.shape[1], 32, random);
      for (const auto& [suffix, part] : layout.pack(grid)) {
        draft_.tensors[name.substr(0, name.rfind('.') + 1) + suffix] = part;
      }
    }
    Label(labels);
  }

  void Label(std::string_view labels) {
    draft_.Configure(fmt::format(R"({{"quantization_config": {}}})", labels));
  }

  DraftTensor& Part(std::string_view suffix) {
    return draft_.tensors[fmt::format("{}.{}", kModule, suffix)];
  }

  void MakeFp8(const std::vector<uint64_t>& scale_shape) {
    Part("weight") = {"F8_E4M3", {kWidth, kHidden}, std::string(kWidth * kHidden, '\x38')};
    Part("weight_scale_inv") = RandomTensor("", scale_shape, "F32");
    std::ranges::fill(Part("weight_scale_inv").bytes, '\x3F');
  }

  std::string Warnings(const OpenOptions& options = {}) {
    draft_.Write();
    const auto checkpoint = Checkpoint::Open(draft_.folder.path(), options);
    if (!checkpoint.ok()) return checkpoint.status().ToString();
    std::string lines;
    for (const std::string& line : (*checkpoint)->warnings()) lines += line + "\n";
    return lines;
  }

  testing::AssertionResult WarnsOnlyOf(std::string_view words, const OpenOptions& options = {}) {
    const std::string lines = Warnings(options);
    return testing::AssertionResult(lines.find(words) != std::string::npos &&
                                    lines.find("the tensors are believed") != std::string::npos &&
                                    std::ranges::count(lines, '\n') == 1)
           << lines;
  }

  absl::Status ReadModule() {
    ASSIGN_OR_RETURN(const auto checkpoint, draft_.WriteAndOpen());
    HostMatrix matrix;
    return checkpoint->ReadMatrix(kWeight, matrix);
  }

  DraftCheckpoint draft_{kHidden, kWidth};
};

TEST_F(QuantizationTest, TrueLabelsGetNoWarning) {
  Quantize("gemm", R"({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM",
                       "modules_to_not_convert": ["self_attn", "mlp.gate"]})");
  EXPECT_EQ(Warnings({.quantization = "awq_marlin"}), "");
  const std::vector<FormatUse> formats = draft_.Open().value()->formats();
  const auto experts = std::ranges::find(formats, "experts", &FormatUse::kind);
  ASSERT_NE(experts, formats.end());
  EXPECT_EQ(experts->format, "AutoAWQ GEMM, 4-bit, groups of 32");
  EXPECT_EQ(experts->matrices, 30);
}

TEST_F(QuantizationTest, EachWrongLabelIsOneLine) {
  Quantize("marlin");
  EXPECT_TRUE(WarnsOnlyOf("stored as AutoAWQ Marlin, though config.json names no quantization"));
  for (const auto& [labels, words] : {
           std::pair(R"("version": "gemm")",
                     "says awq gemm; the tensors are believed (and 29 more"),
           std::pair(R"("version": "marlin", "bits": 8)", "4-bit codes, though config.json says 8"),
           std::pair(R"("version": "marlin", "group_size": 128)", "says groups of 128"),
       }) {
    Label(fmt::format(R"({{"quant_method": "awq", "ignore": ["attn"], {}}})", labels));
    EXPECT_TRUE(WarnsOnlyOf(words));
  }
  Label(R"({"quant_method": "marlin", "ignore": ["attn"], "bits": "four", "group_size": [1]})");
  EXPECT_EQ(Warnings(), "");
  EXPECT_TRUE(WarnsOnlyOf("--quantization says fp8", {.quantization = "fp8"}));
}

TEST_F(QuantizationTest, ExclusionsAreOnlyCrossChecked) {
  Quantize("packed");
  const auto exclude = [&](std::string_view list) {
    Label(fmt::format(R"({{"quant_method": "compressed-tensors", "ignore": [{}]}})", list));
  };
  for (const char* list : {R"("re:.*attn\\..*", "re:.*mlp.gate$")", R"("model.layers.*.self_attn")",
                           R"("language_model.model.layers.0.self_attn", "layers.1.self_attn")",
                           R"x("re:(?!.*experts)")x"}) {
    exclude(list);
    EXPECT_EQ(Warnings(), "") << list;
  }
  exclude(R"("self_attn.qkv_proj", "o_proj")");
  EXPECT_TRUE(WarnsOnlyOf("k_proj is stored as bfloat16, though config.json does not exclude it"));
  exclude(R"("self_attn", "experts.2")");
  EXPECT_TRUE(WarnsOnlyOf("experts.2.down_proj is stored as compressed-tensors, though"));
}

TEST_F(QuantizationTest, LabelsAreFoundBesideTheConfig) {
  Quantize("gptq symmetric");
  draft_.folder.Write("quantize_config.json",
                      R"({"desc_act": false, "format": "gptq_v2", "dynamic": {"-:.*attn": {}}})");
  EXPECT_TRUE(WarnsOnlyOf("GPTQ version 1, though quantize_config.json means version 2"));
  EXPECT_EQ(Warnings({.headers_only = true}), "");
  draft_.folder.Write("quantize_config.json", "{");
  EXPECT_TRUE(FailsWith(draft_.Open(), "quantize_config.json"));
}

TEST_F(QuantizationTest, WhatTheTensorsCannotSettleIsRefused) {
  Quantize("gptq8");
  for (const auto& [labels, words] : {
           std::pair(R"({"quant_method": "auto-round"})", "version 1 or 2"),
           std::pair(R"({"quant_method": "gptq", "bits": 7})", "7-bit"),
           std::pair(R"({"rotation": "hadamard"})", "no rotation"),
           std::pair(R"({"rotation_config": {"block_size": 32}})", "no rotation_config"),
           std::pair(R"({"spinquant_config": {"r3": true}})", "no spinquant_config"),
           std::pair(R"({"transform_config": {"config_groups": {}}})", "no transform_config"),
           std::pair(R"({"sparsity_config": {"format": "sparse-24-bitmask"}})", "sparsity_config"),
       }) {
    Label(labels);
    EXPECT_TRUE(FailsWith(draft_.WriteAndOpen(), words));
  }
  Label(R"({"transform_config": {}, "sparsity_config": {"format": "dense"},
            "kv_cache_scheme": {"num_bits": 8}})");
  EXPECT_TRUE(IsOk(draft_.WriteAndOpen()));
}

TEST_F(QuantizationTest, ALostGroupIndexIsRefused) {
  const DraftTensors floats = draft_.tensors;
  for (const auto& [layout, suffix, labels] : {
           std::tuple("gptq", "g_idx", R"("desc_act": true)"),
           std::tuple("packed8", "weight_g_idx", R"("quant_method": "compressed-tensors",
               "config_groups": {"a": {"weights": {"actorder": "group", "symmetric": false}}})"),
       }) {
    draft_.tensors = floats;
    Quantize(layout, fmt::format(R"({{"ignore": ["attn"], {}}})", labels));
    EXPECT_EQ(Warnings(), "");
    draft_.tensors.erase(fmt::format("{}.{}", kModule, suffix));
    EXPECT_TRUE(FailsWith(draft_.WriteAndOpen(), kModule + ": expected a g_idx"));
    std::erase_if(draft_.tensors, [](const auto& each) { return each.first.ends_with("g_idx"); });
    EXPECT_TRUE(WarnsOnlyOf("without a g_idx, though config.json says activation order"));
  }
}

TEST_F(QuantizationTest, SchemesOfSingleModulesAreNoDisagreement) {
  Quantize("gptq8", R"({"quant_method": "intel/auto-round", "packing_format": "auto_round",
                        "bits": 4, "group_size": 128,
                        "extra_config": {".*attn.*": {"bits": 16},
                                         ".*experts.*": {"bits": 8, "group_size": 32}}})");
  EXPECT_EQ(Warnings(), "");
}

TEST_F(QuantizationTest, AFloatWeightBesideAScaleNeedsItsStatus) {
  Part("weight_scale") = RandomTensor("", {kWidth, 1});
  EXPECT_TRUE(FailsWith(draft_.WriteAndOpen(), "whether it has been applied"));
  Label(R"({"quantization_status": "frozen"})");
  EXPECT_TRUE(IsOk(draft_.WriteAndOpen()));
}

TEST_F(QuantizationTest, OnlyTensorsThatCannotMatterAreSetAside) {
  Quantize("gptq");
  Part("input_scale") = RandomTensor("", {});
  draft_.tensors["model.layers.0.self_attn.k_scale"] = RandomTensor("", {1});
  Part("bias") = {"F16", {kWidth}, std::string(2 * kWidth, '\0')};
  Part("weight_quantizer._amax") = RandomTensor("", {});
  draft_.tensors["model.layers.0.self_attn.k_proj.k_bias"] = RandomTensor("", {1});
  EXPECT_EQ(draft_.WriteAndOpen().value()->notices().size(), 4);
  Part("bias").bytes.back() = 1;
  EXPECT_TRUE(FailsWith(draft_.WriteAndOpen(), "up_proj.bias: expected no such tensor"));
}

TEST_F(QuantizationTest, EachLostPartIsNamed) {
  const DraftTensors floats = draft_.tensors;
  for (const auto& [layout, suffix] :
       {std::pair("gemm", "qweight"), std::pair("gemm", "qzeros"), std::pair("gemm", "scales"),
        std::pair("gemv", "qzeros"), std::pair("marlin", "scales"), std::pair("gptq", "qzeros"),
        std::pair("gptq", "scales"), std::pair("packed", "weight_scale")}) {
    draft_.tensors = floats;
    Quantize(layout);
    const std::string name = fmt::format("{}.{}", kModule, suffix);
    draft_.tensors.erase(name);
    const absl::Status status = draft_.WriteAndOpen().status();
    EXPECT_TRUE(FailsWith(status, name + ": expected this tensor")) << layout;
    EXPECT_EQ(std::ranges::count(Message(status), '\n'), 1) << status;
  }
}

TEST_F(QuantizationTest, Fp8NeedsAScaleThatFits) {
  MakeFp8({1, 1});
  EXPECT_TRUE(IsOk(ReadModule()));
  for (const std::vector<uint64_t>& shape : {std::vector<uint64_t>{3, 5}, {4, 2}, {7}, {1, 1, 2}}) {
    MakeFp8(shape);
    EXPECT_TRUE(FailsWith(ReadModule(), "up_proj.weight_scale_inv: expected a scale for each"));
  }
  draft_.tensors.erase(kModule + ".weight_scale_inv");
  EXPECT_TRUE(FailsWith(ReadModule(), "up_proj.weight_scale: expected this tensor"));
}

TEST_F(QuantizationTest, ValuesThatAreNotNumbersStopTheLoad) {
  MakeFp8({kWidth, 1});
  Part("weight").bytes[77] = '\xFF';
  EXPECT_TRUE(FailsWith(ReadModule(), kModule + ": expected finite weights"));
  MakeFp8({kWidth, 1});
  Part("weight_scale_inv").bytes.replace(6, 2, "\x80\x7F");
  EXPECT_TRUE(FailsWith(ReadModule(), kModule + ": expected finite scales"));
}

TEST_F(QuantizationTest, AGroupIndexIsNotTrusted) {
  Quantize("gptq");
  Part("g_idx").bytes[0] = 4;
  EXPECT_TRUE(FailsWith(ReadModule(), "expected g_idx to name one of 4 groups, found 4"));
  std::ranges::fill(Part("g_idx").bytes, 0);
  EXPECT_TRUE(FailsWith(ReadModule(), "found too many in group 0"));
}

TEST_F(QuantizationTest, RefusesOtherFormatsByName) {
  const DraftTensors floats = draft_.tensors;
  for (const auto& [suffix, type, columns, words] :
       {std::tuple("SCB", "F32", 1, "bitsandbytes 8-bit"),
        std::tuple("qzeros", "F16", 8, "GEMV-fast"),
        std::tuple("_weight_qdata", "F8_E4M3", 128, "torchao"),
        std::tuple("weight_packed", "I32", 12, "3-bit"),
        std::tuple("weight", "F8_E5M2", 128, "E5M2")}) {
    draft_.tensors = floats;
    draft_.tensors.erase(kModule + ".weight");
    Part(suffix) = RandomTensor("", {kWidth, static_cast<uint64_t>(columns)}, type);
    const absl::Status status = draft_.WriteAndOpen().status();
    EXPECT_TRUE(FailsWith(status, words));
    EXPECT_TRUE(FailsWith(status, "not implemented"));
  }
}

TEST_F(QuantizationTest, SaysToMergeAnAdapter) {
  draft_.folder.Write("adapter_config.json", "{}");
  EXPECT_TRUE(FailsWith(draft_.Open(), "found only an adapter"));
  Part("base_layer.weight") = draft_.tensors.extract(kModule + ".weight").mapped();
  Part("lora_A.default.weight") = RandomTensor("", {4, kHidden});
  EXPECT_TRUE(FailsWith(draft_.WriteAndOpen(), "Merge the adapter"));
}

}  // namespace
}  // namespace conclave::checkpoint
