// Spellings and mistakes. What settings mean is checked in test_against_transformers.py.

#include <array>
#include <cmath>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "tests/checkpoint/draft_checkpoint.h"
#include "tests/status_expectations.h"

namespace conclave::checkpoint {
namespace {

absl::StatusOr<std::unique_ptr<Checkpoint>> OpenWith(std::string_view settings) {
  DraftCheckpoint draft;
  draft.Configure(settings);
  return draft.WriteAndOpen();
}

TEST(ConfigTest, AllSpellingsGiveOneModel) {
  DraftCheckpoint original;
  original.Configure(R"({"rope_theta": 5e5, "torch_dtype": "bfloat16",
      "rope_scaling": {"type": "linear", "factor": 2}})");
  const auto version_4 = original.WriteAndOpen();
  ASSERT_TRUE(IsOk(version_4));
  const std::string rope = R"({"rope_type": "linear", "factor": 2.0, "rope_theta": 500000})";
  for (const std::string& parameters : {rope, R"({"full_attention": )" + rope + "}"}) {
    DraftCheckpoint draft;
    draft.RemoveSetting("num_experts");
    draft.Configure(R"({"num_local_experts": 5.0, "dtype": "bfloat16", "rope_scaling": null,
                        "sliding_window": 4, "rope_parameters": )" +
                    parameters + "}");
    EXPECT_EQ(draft.WriteAndOpen().value()->fingerprint(), (*version_4)->fingerprint());
  }
}

TEST(ConfigTest, YarnLengthensTheContext) {
  const auto checkpoint = OpenWith(R"({"max_position_embeddings": 40960, "rope_scaling":
      {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}})");
  EXPECT_EQ(checkpoint.value()->model().max_positions, 131072);
}

TEST(ConfigTest, NamesWhatItRefuses) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {R"({"architectures": ["Made\nUp"], "model_type": "made_up"})", R"(["Made\nUp"])"},
      {R"({"architectures": [], "model_type": "made_up"})", "made_up"},
      {R"({"architectures": null, "model_type": null})", "architectures: expected one of"},
      {R"({"hidden_act": "gelu"})",
       "hidden_act: expected silu or gelu_pytorch_tanh, found \"gelu\""},
      {R"({"mlp_bias": true})", "mlp_bias"},
      {R"({"is_causal": false})", "is_causal"},
      {R"({"architectures": [""], "model_type": null})", "architectures: expected one of"},
      {R"({"use_bidirectional_attention": true})", "use_bidirectional_attention"},
      {R"({"final_logit_softcapping": 30.0})", "config.json: final_logit_softcapping"},
      {R"({"text_config": {"attn_logit_softcapping": 50}})", "text_config.attn_logit_softcapping"},
      {R"({"text_config": {"vocab_size": 19}, "head_dim": 7})", "config.json: head_dim"},
      {R"({"text_config": [1]})", "text_config: expected an object"},
      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"({"rope_parameters": {"partial_rotary_factor": 0.5}})", "partial_rotary_factor"},
      {R"({"rope_scaling": {"type": "dynamic", "factor": 2}})", "dynamic"},
      {R"({"rope_scaling": {"type": "yarn"}})", "rope_scaling.factor"},
      {R"({"rope_scaling": {"rope_type": "llama3", "factor": 8}})", "low_freq_factor"},
      {R"({"rope_parameters": {"sliding_attention": {"rope_theta": 9}}})", "full_attention"},
      {R"({"num_key_value_heads": 3})", "a divisor of num_attention_heads (4), found 3"},
      {R"({"head_dim": 7})", "head_dim"},
      {R"({"head_dim": null, "hidden_size": 3})", "head_dim"},
      {R"({"num_experts_per_tok": 6})", "at most the 5 experts"},
      {R"({"num_local_experts": 6})", "the same as num_local_experts"},
      {R"({"num_hidden_layers": 4000, "num_experts": 4000})", "num_experts"},
      {R"({"rope_theta": null})", "rope_theta"},
      {R"({"attention_bias": true})", "q_proj.bias"},
  };
  for (const auto& [settings, words] : cases) EXPECT_TRUE(FailsWith(OpenWith(settings), words));
}

TEST(ConfigTest, ChecksTheSettingsOfGemmaAndGlm) {
  for (const auto& [type, settings, words] : std::initializer_list<std::array<const char*, 3>>{
           {"gemma3", R"("hidden_activation": "gelu")", "hidden_activation"},
           {"gemma3", R"("sliding_window": null)", "sliding_window: expected a window"},
           {"gemma3", R"("sliding_window_pattern": 0)", "sliding_window_pattern"},
           {"gemma3", R"("query_pre_attn_scalar": 0)", "query_pre_attn_scalar"},
           {"gemma3", R"("rope_local_base_freq": null)", "rope_local_base_freq"},
           {"glm4", R"("partial_rotary_factor": 0.1)", "at least one of a head's 6 channels"},
           {"glm4v", R"("rope_scaling": {"mrope_section": [8, 12, 12]})",
            "mrope_section: expected a sum of 3"},
           {"glm4_moe", R"("scoring_func": "softmax")", "scoring_func"},
           {"glm4_moe", R"("n_group": 3)", "divides the 128 experts"},
           {"glm4_moe", R"("n_group": 64)", "n_group"},
           {"glm4_moe", R"("n_group": 4, "n_routed_experts": 4)", "groups of two or more"},
           {"glm4_moe", R"("n_group": 4, "topk_group": 5)", "topk_group"},
           {"glm4_moe", R"("n_group": 32, "num_experts_per_tok": 5)", "enough groups of 4"},
           {"glm4_moe", R"("n_shared_experts": 1e6)", "n_shared_experts"},
       }) {
    EXPECT_TRUE(
        FailsWith(OpenWith(fmt::format(R"({{"architectures": null, "model_type": "{}", {}}})", type,
                                       settings)),
                  words));
  }
}

TEST(ConfigTest, ReadsSettingsAtEitherLevel) {
  for (
      const char* settings :
      {R"({"tie_word_embeddings": true, "text_config": {"rope_theta": 9, "eos_token_id": 5}})",
       R"({"tie_word_embeddings": false, "rope_theta": 9, "text_config": {"tie_word_embeddings": true, "eos_token_id": [3, 5]}})"}) {
    DraftCheckpoint draft;
    draft.tensors.erase("lm_head.weight");
    draft.Configure(settings);
    const auto checkpoint = draft.WriteAndOpen();
    ASSERT_TRUE(IsOk(checkpoint));
    EXPECT_TRUE((*checkpoint)->ties_head());
    EXPECT_FLOAT_EQ((*checkpoint)->model().ropes[0].inverse_frequencies[1], 1 / std::cbrt(9.0F));
    EXPECT_EQ((*checkpoint)->end_tokens(), (std::vector<int32_t>{3, 5}));
  }
}

// The base moved into rope_parameters, and a reader of the old place silently got the default.
TEST(ConfigTest, FindsTheRopeBaseWhereverItIs) {
  for (const char* settings :
       {R"({"rope_theta": 1e6})", R"({"rope_parameters": {"rope_theta": 1e6}})",
        R"({"rope_parameters": {"full_attention": {"rope_theta": 1e6}}})",
        R"({"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "default"}})"}) {
    EXPECT_FLOAT_EQ(OpenWith(settings).value()->model().ropes[0].inverse_frequencies[1], 0.01F)
        << settings;
  }
}

TEST(ConfigTest, ChecksLayerTypes) {
  for (const auto& [types, words] :
       {std::pair(R"(["full_attention"])", "each of 2 layers"),
        std::pair(R"(["full_attention", "linear_attention"])", "linear_attention"),
        std::pair(R"(["full_attention", "sliding_attention"])", "use_sliding_window")}) {
    const std::string settings = fmt::format(
        R"({{"architectures": null, "model_type": "qwen3", "layer_types": {}}})", types);
    EXPECT_TRUE(FailsWith(OpenWith(settings), words));
  }
}

TEST(ConfigTest, NamesEverySettingThatIsAbsurd) {
  for (const char* key : {"architectures",
                          "vocab_size",
                          "hidden_size",
                          "num_hidden_layers",
                          "num_attention_heads",
                          "num_key_value_heads",
                          "head_dim",
                          "num_experts",
                          "num_experts_per_tok",
                          "moe_intermediate_size",
                          "decoder_sparse_step",
                          "mlp_only_layers",
                          "rms_norm_eps",
                          "max_position_embeddings",
                          "rope_theta",
                          "rope_scaling",
                          "norm_topk_prob",
                          "hidden_act",
                          "tie_word_embeddings",
                          "sliding_window"}) {
    for (const char* value : {"-1", "1e300", "-0.5", "\"12\"", "[[]]"}) {
      const std::string settings = fmt::format(
          R"({{"model_type": null, "use_sliding_window": true, "{}": {}}})", key, value);
      EXPECT_TRUE(FailsWith(OpenWith(settings), fmt::format("config.json: {}: expected", key)))
          << settings;
    }
  }
}

TEST(EndTokensTest, JoinsBothFiles) {
  DraftCheckpoint draft;
  draft.folder.Write("generation_config.json", R"({"eos_token_id": [7, 19, 2, 7]})");
  const auto checkpoint = draft.WriteAndOpen().value();
  EXPECT_EQ(checkpoint->end_tokens(), (std::vector<int32_t>{2, 3, 7}));
  EXPECT_EQ(checkpoint->notices().size(), 1);
}

TEST(EndTokensTest, RefusesABrokenFile) {
  DraftCheckpoint draft;
  for (const char* contents : {"{", R"({"eos_token_id": "</s>"})"}) {
    draft.folder.Write("generation_config.json", contents);
    EXPECT_TRUE(FailsWith(draft.WriteAndOpen(), "generation_config.json: "));
  }
}

}  // namespace
}  // namespace conclave::checkpoint
