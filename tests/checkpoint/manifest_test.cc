// Finding, checking and reading the weights.

#include <algorithm>
#include <cstdlib>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "tests/checkpoint/draft_checkpoint.h"
#include "tests/status_expectations.h"

namespace conclave::checkpoint {
namespace {

enum class Layout : uint8_t { kOneByOne, kFused, kTransposed };

struct Sizes {
  uint64_t hidden;
  uint64_t width;
};

class ExpertLayoutTest : public testing::TestWithParam<std::tuple<Layout, Sizes, std::string>> {};

TEST_P(ExpertLayoutTest, ReadsEachExpertsBytesAndNoOthers) {
  const auto& [layout, sizes, type] = GetParam();
  DraftCheckpoint draft(sizes.hidden, sizes.width, type);
  const DraftTensors original = draft.tensors;
  if (layout != Layout::kOneByOne) draft.FuseExperts(layout == Layout::kTransposed);
  draft.Write(3);
  const auto opened = draft.Open();
  ASSERT_TRUE(IsOk(opened));
  const Checkpoint& checkpoint = **opened;

  HostMatrix matrix;
  uint64_t wanted_bytes = 0;
  for (int number = 0; number < DraftCheckpoint::kLayers * DraftCheckpoint::kExperts; ++number) {
    const auto [layer, expert] = std::div(number, DraftCheckpoint::kExperts);
    for (const auto& [role, name] : {std::pair(model::kGate, "gate"), std::pair(model::kUp, "up"),
                                     std::pair(model::kDown, "down")}) {
      const DraftTensor& expected = original.at(ExpertTensorName(layer, expert, name));
      ASSERT_TRUE(IsOk(checkpoint.ReadMatrix({role, layer, expert}, matrix)));
      EXPECT_EQ(BytesOf(matrix), expected.bytes);
      EXPECT_EQ(matrix.format, checkpoint.Format({role, layer, expert}));
      EXPECT_EQ(matrix.format.rows, expected.shape[0]);
      wanted_bytes += expected.bytes.size();
      EXPECT_EQ(checkpoint.bytes_read(), wanted_bytes);
    }
  }
  EXPECT_EQ(checkpoint.expert_bytes(), wanted_bytes);
  uint64_t all_bytes = 0;
  for (const auto& [name, tensor] : original) all_bytes += tensor.bytes.size();
  EXPECT_EQ(checkpoint.replicated_bytes(), all_bytes - wanted_bytes);
}

// In two of the sizes, one of the fused tensors is square.
INSTANTIATE_TEST_SUITE_P(All, ExpertLayoutTest,
                         testing::Combine(testing::Values(Layout::kOneByOne, Layout::kFused,
                                                          Layout::kTransposed),
                                          testing::Values(Sizes{45, 35}, Sizes{14, 7}, Sizes{9, 9}),
                                          testing::Values("BF16", "F32")));

TEST(ManifestTest, WidensVectorsOfEachType) {
  using std::string_literals::operator""s;
  DraftCheckpoint draft(2, 3);
  for (const auto& [type, bytes] :
       {std::pair("BF16", "\xC0\x3F\x00\xC0"s), std::pair("F16", "\x00\x3E\x00\xC0"s),
        std::pair("F32", "\x00\x00\xC0\x3F\x00\x00\x00\xC0"s)}) {
    draft.tensors["model.norm.weight"] = {type, {2}, bytes};
    EXPECT_EQ(draft.WriteAndOpen().value()->ReadVector({"final_norm"}).value(),
              (std::vector{1.5F, -2.0F}));
  }
}

TEST(ManifestTest, TheTensorsDecideTheType) {
  DraftCheckpoint draft(12, 7, "F16");
  draft.Configure(R"({"torch_dtype": "bfloat16", "quantization_config": {"quant_method": "awq"}})");
  const auto checkpoint = draft.WriteAndOpen().value();
  EXPECT_EQ(checkpoint->model().narrow_type, Encoding::kFloat16);
  EXPECT_EQ(checkpoint->warnings().size(), 2);
  EXPECT_EQ(DraftCheckpoint(12, 7, "F32").WriteAndOpen().value()->model().narrow_type,
            Encoding::kBfloat16);
}

TEST(ManifestTest, TiesTheHeadOnlyWhenToldToAndOneMatrixIsStored) {
  for (const char* name : {"lm_head.weight", "model.embed_tokens.weight"}) {
    DraftCheckpoint draft;
    draft.Configure(R"({"tie_word_embeddings": true})");
    EXPECT_FALSE(draft.WriteAndOpen().value()->ties_head());
    EXPECT_EQ(draft.Open().value()->warnings().size(), 1);
    draft.tensors.erase(name);
    EXPECT_TRUE(draft.WriteAndOpen().value()->ties_head());
    draft.Configure(R"({"tie_word_embeddings": false})");
    EXPECT_TRUE(FailsWith(draft.WriteAndOpen(), name));
  }
}

TEST(ManifestTest, CountsLikeFaultsTogether) {
  DraftCheckpoint draft;
  draft.Configure(R"({"moe_intermediate_size": 8})");
  draft.tensors.erase(ExpertTensorName(1, 4, "up"));
  draft.tensors["model.layers.0.self_attn.q_proj.bias"] = RandomTensor("", {24});
  const absl::Status status = draft.WriteAndOpen().status();
  EXPECT_TRUE(
      FailsWith(status, "experts.0.gate_proj.weight: expected shape [8, 12], found [7, 12]"));
  EXPECT_TRUE(FailsWith(status, "(and 28 more like it)"));
  EXPECT_TRUE(FailsWith(status, "layers.1.mlp.experts.4.up_proj.weight: expected a tensor"));
  EXPECT_TRUE(FailsWith(status, "q_proj.bias: expected no such tensor"));
  EXPECT_EQ(std::ranges::count(Message(status), '\n'), 3);
}

TEST(ManifestTest, RefusesFusedExpertsThatDoNotFit) {
  DraftCheckpoint draft;
  draft.FuseExperts(false);
  const std::string down = "model.layers.1.mlp.experts.down_proj";
  draft.tensors[down + "_bias"] = RandomTensor("", {5, 12});
  EXPECT_TRUE(FailsWith(draft.WriteAndOpen(), "down_proj_bias: expected no such tensor"));
  draft.tensors[down].shape = {5, 7, 12};
  EXPECT_TRUE(FailsWith(draft.WriteAndOpen(), "expected shape [5, 12, 7], found [5, 7, 12]"));
  draft.tensors.erase(down);
  EXPECT_TRUE(FailsWith(draft.WriteAndOpen(), down + ": expected a tensor"));
}

TEST(ManifestTest, RefusesLayersThatTheConfigDoesNotHave) {
  DraftCheckpoint draft;
  draft.Configure(R"({"num_hidden_layers": 1})");
  EXPECT_TRUE(
      FailsWith(draft.WriteAndOpen(), "model.layers.1.input_layernorm.weight: expected no"));
}

void MoveTensors(DraftCheckpoint& draft, const std::string& prefix, const std::string& head) {
  for (auto& [name, tensor] : std::exchange(draft.tensors, {})) {
    draft.tensors[name.starts_with("model.") ? prefix + name.substr(6) : head + name] =
        std::move(tensor);
  }
}

TEST(ManifestTest, FindsTheTextModelUnderAnyPrefix) {
  const std::string usual = DraftCheckpoint().WriteAndOpen().value()->fingerprint();
  for (const auto& [prefix, head] :
       {std::pair("", ""), std::pair("language_model.model.", "language_model."),
        std::pair("model.language_model.", ""), std::pair("_orig_mod.model.", "_orig_mod.")}) {
    DraftCheckpoint draft;
    MoveTensors(draft, prefix, head);
    // A tower's layers may be named like the text model's.
    draft.tensors["model.visual.layers.0.input_layernorm.weight"] = RandomTensor("", {3});
    const auto checkpoint = draft.WriteAndOpen();
    ASSERT_TRUE(IsOk(checkpoint));
    EXPECT_EQ((*checkpoint)->fingerprint(), usual);
    EXPECT_EQ((*checkpoint)->warnings().size(), 1);
    EXPECT_EQ((*checkpoint)->notices().size(), 1);

    const std::string embedding = std::string(prefix) + "embed_tokens.weight";
    draft.tensors.erase(embedding);
    const absl::Status status = draft.WriteAndOpen().status();
    EXPECT_TRUE(FailsWith(status, "- " + embedding + ": expected a tensor"));
    EXPECT_FALSE(FailsWith(status, "more like it"));
  }
}

TEST(ManifestTest, RefusesASecondTextModel) {
  DraftCheckpoint draft;
  MoveTensors(draft, "language_model.model.", "language_model.");
  draft.tensors.merge(DraftCheckpoint().tensors);
  EXPECT_TRUE(FailsWith(draft.WriteAndOpen(), "language_model.lm_head.weight: expected no such"));
}

TEST(ManifestTest, SetsPredictionLayersAside) {
  DraftCheckpoint draft;
  for (const char* name : {"model.layers.2.enorm.weight", "model.layers.2.embed_tokens.weight",
                           "model.layers.3.enorm.weight", "mtp.fc.weight"}) {
    draft.tensors[name] = RandomTensor("", {12});
  }
  const auto checkpoint = draft.WriteAndOpen();
  ASSERT_TRUE(IsOk(checkpoint));
  ASSERT_EQ((*checkpoint)->notices().size(), 3);
  EXPECT_TRUE((*checkpoint)->notices()[0].starts_with("set aside 2 tensors under model.layers.2."));
}

TEST(ManifestTest, SetsRotaryFrequenciesAside) {
  DraftCheckpoint draft;
  draft.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = RandomTensor("", {3});
  draft.tensors["model.layers.1.self_attn.rotary_emb.inv_freq"] = RandomTensor("", {3});
  const auto checkpoint = draft.WriteAndOpen().value();
  ASSERT_EQ(checkpoint->notices().size(), 1);
  EXPECT_TRUE(checkpoint->notices()[0].ends_with("from config.json (and 1 more like it)"));
}

TEST(FingerprintTest, TellsTwoTrainingsApart) {
  DraftCheckpoint draft;
  const std::string usual = draft.WriteAndOpen().value()->fingerprint();
  DraftTensor& tuned = draft.tensors.at("model.layers.1.self_attn.v_proj.weight");
  tuned = RandomTensor("another seed", tuned.shape);
  EXPECT_NE(draft.WriteAndOpen().value()->fingerprint(), usual);
}

TEST(FingerprintTest, FollowsTheModelAndNotItsFiles) {
  const std::string usual = DraftCheckpoint().WriteAndOpen().value()->fingerprint();
  DraftCheckpoint draft;
  draft.FuseExperts(false);
  EXPECT_EQ(draft.WriteAndOpen().value()->fingerprint(), usual);
  draft.tensors["lm_head.weight"].type = "F16";
  EXPECT_NE(draft.WriteAndOpen().value()->fingerprint(), usual);
  draft.tensors["lm_head.weight"].type = "BF16";
  draft.Configure(R"({"rope_theta": 1001})");
  EXPECT_NE(draft.WriteAndOpen().value()->fingerprint(), usual);
}

}  // namespace
}  // namespace conclave::checkpoint
