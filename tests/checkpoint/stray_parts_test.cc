// Folders that hold more than one model, or labels, settings and tensors that do not belong.

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "conclave/control/control.pb.h"
#include "tests/checkpoint/draft_checkpoint.h"
#include "tests/status_expectations.h"

namespace conclave::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndexFile = "model.safetensors.index.json";

std::string UsualFingerprint() { return DraftCheckpoint().WriteAndOpen().value()->fingerprint(); }

// Otherwise a worker of another version would be told that its checkpoint differs.
TEST(Fingerprint, ChangesOnlyWithTheProtocol) {
  EXPECT_EQ(fmt::format("{} in protocol {}", UsualFingerprint(), int{control::PROTOCOL_VERSION}),
            "b7df3b674ca2ac55 in protocol 12")
      << "if the fingerprint has changed, raise PROTOCOL_VERSION in control.proto";
}

// Expects the usual model, with one warning.
void ExpectWarning(const absl::StatusOr<std::unique_ptr<Checkpoint>>& checkpoint,
                   std::string_view words) {
  ASSERT_TRUE(IsOk(checkpoint));
  EXPECT_EQ((*checkpoint)->fingerprint(), UsualFingerprint());
  ASSERT_EQ((*checkpoint)->warnings().size(), 1) << words;
  const std::string& warning = (*checkpoint)->warnings().front();
  EXPECT_NE(warning.find(words), std::string::npos) << warning;
}

void Retrain(DraftCheckpoint& draft, const std::string& name) {
  DraftTensor& tensor = draft.tensors.at(name);
  tensor = RandomTensor("another seed", tensor.shape);
}

TEST(TwoModelsTest, RefusesASingleFileBesideAllShards) {
  DraftCheckpoint draft;
  draft.Write();
  draft.Write(3);
  EXPECT_TRUE(FailsWith(draft.Open(), "both model.safetensors and model.safetensors.index.json"));
  fs::remove(draft.folder.path() / kIndexFile);
  EXPECT_TRUE(FailsWith(draft.Open(), "both model.safetensors and model-00001-of-00003"));
}

TEST(TwoModelsTest, TakesASingleFileBeforeSomeShards) {
  DraftCheckpoint draft;
  draft.Write();
  Retrain(draft, "lm_head.weight");
  draft.Write(2);
  fs::remove(draft.folder.path() / "model-00002-of-00002.safetensors");
  ExpectWarning(draft.Open(), "model-00001-of-00002.safetensors is not used");
}

TEST(TwoModelsTest, TheConfigMayNameTheWeights) {
  for (const int named_shards : {1, 3}) {
    DraftCheckpoint draft;
    draft.Configure(fmt::format(R"({{"transformers_weights": "{}"}})",
                                named_shards == 1 ? "model.safetensors" : kIndexFile));
    draft.Write(named_shards);
    Retrain(draft, "lm_head.weight");
    draft.Write(4 - named_shards);
    ExpectWarning(draft.Open(), "is not used");
  }
}

TEST(TwoModelsTest, OtherWeightsDoNotStandInForTheNamedOnes) {
  for (const char* name : {"gone.safetensors", "../model.safetensors", "config.json"}) {
    DraftCheckpoint draft;
    draft.Configure(fmt::format(R"({{"transformers_weights": "{}"}})", name));
    EXPECT_TRUE(FailsWith(draft.WriteAndOpen(), "transformers_weights: expected")) << name;
  }
}

TEST(TwoModelsTest, AnIndexMayListTheSingleFile) {
  DraftCheckpoint draft;
  const DraftTensors head = {{"lm_head.weight", draft.tensors.at("lm_head.weight")}};
  Retrain(draft, "lm_head.weight");
  draft.Write();
  draft.folder.Write("head.safetensors", SafetensorsFile(head));
  std::string index = R"({"weight_map": {"lm_head.weight": "head.safetensors")";
  for (const auto& [name, tensor] : draft.tensors) {
    if (!head.contains(name)) index += fmt::format(R"(, "{}": "model.safetensors")", name);
  }
  draft.folder.Write(kIndexFile, index + "}}");
  ExpectWarning(draft.Open(), "lm_head.weight in model.safetensors is a second copy");
}

TEST(TwoModelsTest, OnlyAnIndexChoosesBetweenSetsOfShards) {
  DraftCheckpoint draft;
  draft.Write(2);
  draft.Write(3);
  ExpectWarning(draft.Open(), "model-00001-of-00002.safetensors is not used");
  fs::remove(draft.folder.path() / kIndexFile);
  EXPECT_TRUE(FailsWith(draft.Open(), "both model-00001-of-00002.safetensors and model-00001-of"));
}

TEST(TwoModelsTest, RefusesTwoIndexesOfOtherNames) {
  DraftCheckpoint draft;
  draft.Write();
  fs::rename(draft.folder.path() / "model.safetensors", draft.folder.path() / "a.safetensors");
  draft.folder.Write("a.safetensors.index.json", "{}");
  draft.folder.Write("b.safetensors.index.json", "{}");
  EXPECT_TRUE(FailsWith(draft.Open(), "both a.safetensors.index.json and b.safetensors.index"));
}

TEST(AdapterTest, IsRefusedBesideTheWeightsAndHalfOfOneIsAWarning) {
  for (const char* weights : {"adapter_model.safetensors", "adapter_model.bin"}) {
    DraftCheckpoint draft;
    const fs::path config = draft.folder.Write("adapter_config.json", "{}");
    ExpectWarning(draft.WriteAndOpen(), "no adapter is applied");
    draft.folder.Write(weights, "never read");
    EXPECT_TRUE(FailsWith(draft.Open(), "Merge the adapter"));
    fs::remove(config);
    ExpectWarning(draft.Open(), fmt::format("{} is not used", weights));
  }
}

TEST(AdapterTest, IsNamedAmongTheWeights) {
  for (const char* name : {"model.layers.0.self_attn.q_proj.lora_A.default.weight",
                           "base_model.model.model.layers.1.self_attn.v_proj.lora_B.weight",
                           "model.layers.0.self_attn.k_proj.base_layer.qweight",
                           "lm_head.modules_to_save.default.weight"}) {
    DraftCheckpoint draft;
    draft.tensors[name] = RandomTensor("", {2, 12});
    EXPECT_TRUE(FailsWith(draft.WriteAndOpen(), "Merge the adapter")) << name;
  }
}

TEST(LabelsTest, TheTensorsOutweighAStrayOne) {
  for (const auto& [settings, words] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"architectures": ["Made\nUp"]})", R"(architectures is ["Made\nUp"])"},
           {R"({"architectures": ["Qwen3MoeModel"]})", "read as Qwen3-MoE"},
           {R"({"architectures": ["LlamaForCausalLM"]})", "which model_type names"},
           {R"({"model_type": "llama"})", "which architectures names"},
           {R"({"model_type": "qwen_ref", "architectures": ["FSDPQwen3MoeForCausalLM"],
                "auto_map": {"AutoModelForCausalLM": "code.Qwen3MoeForCausalLM"}})",
            R"(model_type is "qwen_ref")"}}) {
    DraftCheckpoint draft;
    draft.Configure(settings);
    ExpectWarning(draft.WriteAndOpen(), words);
  }
}

TEST(LabelsTest, RefusesARenamedModelThatHasItsOwnCode) {
  DraftCheckpoint draft;
  draft.Configure(R"({"architectures": ["LoopedForCausalLM"],
                      "auto_map": {"AutoModelForCausalLM": "code.LoopedForCausalLM"}})");
  EXPECT_TRUE(FailsWith(draft.WriteAndOpen(), "no code of the model's own"));
}

TEST(LabelsTest, RefusesOneThatMayBeTrue) {
  for (const auto& [settings, words] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"model_type": "olmo2"})", R"(found "olmo2". That is another model)"},
           {R"({"architectures": ["FSDPOlmo2ForCausalLM"]})", "That is another model"},
           {R"({"text_config": {"model_type": "llama4_text"}})", "text_config.model_type"},
           {R"({"model_type": "new", "logits_scaling": 8})", "does not read logits_scaling"},
           {R"({"architectures": ["New"], "text_config": {"use_rope": false}})", "read use_rope"},
           {R"({"model_type": "new", "rope_scaling": {"beta": 2}})", "does not read beta"},
           {R"({"architectures": ["LlamaForCausalLM"], "clip_qkv": 8})", "read clip_qkv"}}) {
    DraftCheckpoint draft;
    draft.Configure(settings);
    EXPECT_TRUE(FailsWith(draft.WriteAndOpen(), words)) << settings;
  }
}

TEST(WrapperTest, IsDroppedFromWithinNames) {
  for (const char* wrapper : {"_checkpoint_wrapped_module.", "_orig_mod.",
                              "_fsdp_wrapped_module._checkpoint_wrapped_module."}) {
    DraftCheckpoint draft;
    constexpr std::string_view kLayer = "model.layers.0.";
    for (const auto& [name, tensor] : std::exchange(draft.tensors, {})) {
      const bool is_in_layer = name.starts_with("model.layers.");
      draft.tensors[is_in_layer ? std::string(name).insert(kLayer.size(), wrapper) : name] = tensor;
    }
    draft.Write(2);
    ExpectWarning(draft.Open(), "has a wrapper's name in it");

    draft.tensors["model.layers.0.input_layernorm.weight"] = RandomTensor("", {12});
    draft.Write(2);
    EXPECT_TRUE(FailsWith(draft.Open(), "expected one copy"));
  }
}

TEST(LeftoversTest, SetsAsideWhatTakesNoPartInTheLogits) {
  for (const char* name :
       {"v_head.summary.weight", "score.weight", "model.value_head.0.bias", "medusa_heads.1.weight",
        "optimizer.state.0.step", "model.layers.0.self_attn.q_proj.weight.exp_avg_sq",
        "model.layers.1.mlp.experts.2.up_proj.weight_observer.scale", "model.rotary_emb.cos",
        "model.layers.0.mlp.tokens_per_expert", "model.position_ids"}) {
    DraftCheckpoint draft;
    draft.tensors[name] = RandomTensor("", {1, 12});
    const auto checkpoint = draft.WriteAndOpen();
    ASSERT_TRUE(IsOk(checkpoint));
    EXPECT_EQ((*checkpoint)->fingerprint(), UsualFingerprint());
    EXPECT_TRUE((*checkpoint)->notices().at(0).starts_with(fmt::format("set aside {}", name)));
  }
}

TEST(LeftoversTest, RefusesWhatMay) {
  for (const char* name : {"lm_head.bias", "model.layers.0.mlp.score.weight",
                           "model.layers.0.self_attn.sink_head.weight", "model.adapter.weight"}) {
    DraftCheckpoint draft;
    draft.tensors[name] = RandomTensor("", {19});
    EXPECT_TRUE(FailsWith(draft.WriteAndOpen(), "could change its output")) << name;
  }
}

TEST(MlxTest, ReadsStacksOfFloatsAndNamesItsQuantization) {
  DraftCheckpoint draft;
  const DraftTensors original = draft.tensors;
  for (int layer = 0; layer < DraftCheckpoint::kLayers; ++layer) {
    for (const char* part : {"gate", "up", "down"}) {
      DraftTensor& stack =
          draft.tensors[fmt::format("model.layers.{}.mlp.switch_mlp.{}_proj.weight", layer, part)];
      for (int expert = 0; expert < DraftCheckpoint::kExperts; ++expert) {
        const auto one = draft.tensors.extract(ExpertTensorName(layer, expert, part)).mapped();
        stack = {one.type,
                 {DraftCheckpoint::kExperts, one.shape[0], one.shape[1]},
                 stack.bytes + one.bytes};
      }
    }
  }
  const auto checkpoint = draft.WriteAndOpen();
  ASSERT_TRUE(IsOk(checkpoint));
  EXPECT_EQ((*checkpoint)->fingerprint(), UsualFingerprint());
  HostMatrix matrix;
  ASSERT_TRUE(IsOk((*checkpoint)->ReadMatrix({model::kUp, 1, 3}, matrix)));
  EXPECT_EQ(BytesOf(matrix), original.at(ExpertTensorName(1, 3, "up")).bytes);

  draft.tensors["model.layers.0.mlp.switch_mlp.up_proj.weight"] = {
      "U32", {5, 7, 2}, std::string(280, 'x')};
  EXPECT_TRUE(FailsWith(draft.WriteAndOpen(), "MLX quantization"));
}

std::vector<std::string> WarningsWith(std::string_view settings) {
  DraftCheckpoint draft;
  draft.Configure(settings);
  return draft.WriteAndOpen().value()->warnings();
}

TEST(RopeKeysTest, NamesEachThatIsNotUsed) {
  for (const auto& [settings, start] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"("rope_scaling": {"factor": 4})", "rope_scaling.factor is 4"},
           {R"("rope_scaling": {"type": "yarn", "factor": 4, "beta_fats": 8})",
            "rope_scaling.beta_fats"},
           {R"("rope_scaling": {"type": "yarn", "factor": 4, "mscale": 0.7})",
            "rope_scaling.mscale"},
           {R"("rope_scaling": {"type": "yarn", "factor": 4, "apply_yarn_scaling": false})",
            "rope_scaling.apply_yarn_scaling"},
           {R"("rope_scaling": {"type": "yarn", "rope_type": "linear", "factor": 4})",
            "rope_scaling.type"},
           {R"("rope_scaling": {"type": "linear", "factor": 4}, "rope_parameters": {"factor": 2})",
            "rope_parameters.factor"},
           {R"("rope_parameters": {"full_attention": {"rope_dim": 2}})",
            "rope_parameters.full_attention.rope_dim"},
           {R"("rope_parameters": {"rope_theta": 5}, "rope_theta": 6)", "rope_theta is 6"},
           {R"("text_config": {"rope_theta": 5}, "rope_theta": 6)", "rope_theta is 6"},
           {R"("rope_parameters": {"rope_theta": 5}, "rope_scaling": {"type": "default"})",
            "rope_parameters.rope_theta is 5, and is used, though beside a rope_scaling"},
           {R"("llama_4_scaling": {"beta": 0.1})", "llama_4_scaling.beta"},
           {R"("use_dynamic_ntk": true)", "use_dynamic_ntk"},
           {R"("use_logn_attn": true)", "use_logn_attn"},
           {R"("nope_layer_interval": 2)", "nope_layer_interval"},
           {R"("rope_interleaved": true)", "rope_interleaved"},
           {R"("rotary_dim": 2)", "rotary_dim"},
           {R"("no_rope_layers": [1, 0])", "no_rope_layers"}}) {
    const std::vector<std::string> warnings = WarningsWith(fmt::format("{{{}}}", settings));
    ASSERT_EQ(warnings.size(), 1) << settings;
    EXPECT_TRUE(warnings[0].starts_with(fmt::format("config.json: {}", start))) << warnings[0];
  }
}

TEST(RopeKeysTest, SaysNothingOfRepeatsAndNeutralValues) {
  EXPECT_EQ(WarningsWith(R"({"rope_theta": 5, "rope_interleaved": false, "rope_ratio": null,
      "rope_parameters": {"rope_theta": 5.0, "rope_type": "default"},
      "rope_scaling": {"type": "yarn", "rope_type": "yarn", "factor": 4, "finetuned": true,
                       "attn_factor": 1.0, "extrapolation_factor": 1}})"),
            std::vector<std::string>());
}

// DeepSeek-R1-0528-Qwen3-8B's settings, whose attn_factor is there to cancel YaRN's scale.
TEST(RopeKeysTest, AppliesAttnFactor) {
  DraftCheckpoint draft;
  draft.Configure(R"({"rope_scaling":
      {"rope_type": "yarn", "factor": 4.0, "attn_factor": 0.8782488562869419}})");
  EXPECT_FLOAT_EQ(draft.WriteAndOpen().value()->model().ropes[0].scale, 1);
}

TEST(ExpertSamplesTest, CoverEachMatrixOfASmallModelInEitherLayout) {
  for (const bool fuses : {false, true}) {
    for (const std::string& name : {ExpertTensorName(0, 0, "gate"), ExpertTensorName(0, 3, "up"),
                                    ExpertTensorName(1, 4, "down")}) {
      DraftCheckpoint draft;
      Retrain(draft, name);
      if (fuses) draft.FuseExperts(false);
      EXPECT_NE(draft.WriteAndOpen().value()->fingerprint(), UsualFingerprint()) << name;
    }
  }
}

TEST(ExpertSamplesTest, AreOneForEachExpertOfALargeModel) {
  constexpr int kExperts = 2100;
  constexpr uint64_t kMatrixBytes = 2 * 2 * 1;
  DraftCheckpoint draft(2, 1);
  draft.Configure(fmt::format(R"({{"num_experts": {}}})", kExperts));
  for (int layer = 0; layer < DraftCheckpoint::kLayers; ++layer) {
    draft.tensors[fmt::format("model.layers.{}.mlp.gate.weight", layer)] =
        RandomTensor("", {kExperts, 2});
    for (int expert = 0; expert < kExperts; ++expert) {
      for (const char* part : {"gate", "up", "down"}) {
        draft.tensors[ExpertTensorName(layer, expert, part)] =
            draft.tensors.at(ExpertTensorName(0, 0, part));
      }
    }
  }
  const auto checkpoint = draft.WriteAndOpen().value();
  const std::string usual = checkpoint->fingerprint();
  EXPECT_LT(checkpoint->bytes_read(), kMatrixBytes * kExperts * DraftCheckpoint::kLayers * 3 / 2);
  for (const char* part : {"gate", "up", "down"}) Retrain(draft, ExpertTensorName(1, 1234, part));
  EXPECT_NE(draft.WriteAndOpen().value()->fingerprint(), usual);
}

TEST(ExpertSamplesTest, ShowAChangeThatKeptTheFilesSizeAndDate) {
  DraftCheckpoint draft;
  const auto checkpoint = draft.WriteAndOpen().value();
  checkpoint->fingerprint();
  const fs::path file = draft.folder.path() / "model.safetensors";
  const fs::file_time_type date = fs::last_write_time(file);
  Retrain(draft, ExpertTensorName(1, 2, "down"));
  draft.Write();
  fs::last_write_time(file, date);
  HostMatrix matrix;
  EXPECT_TRUE(IsOk(checkpoint->ReadMatrix({model::kDown, 1, 1}, matrix)));
  EXPECT_TRUE(FailsWith(checkpoint->ReadMatrix({model::kDown, 1, 2}, matrix),
                        "experts.2.down_proj has changed"));
}

}  // namespace
}  // namespace conclave::checkpoint
