// Safetensors headers, and which files of a folder count.

#include <sys/resource.h>
#include <sys/stat.h>

#include <filesystem>
#include <string>
#include <utility>

#include <gtest/gtest.h>

#include "tests/checkpoint/draft_checkpoint.h"
#include "tests/status_expectations.h"

namespace conclave::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kFirstShard = "model-00001-of-00003.safetensors";
constexpr const char* kSecondShard = "model-00002-of-00003.safetensors";

std::string OneTensor(std::string_view type, std::string_view shape, std::string_view offsets) {
  return SafetensorsFile(
      fmt::format(R"({{"a":{{"dtype":{},"shape":{},"data_offsets":{}}}}})", type, shape, offsets),
      "12345678");
}

TEST(SafetensorsTest, RefusesDamagedFiles) {
  const std::pair<std::string, std::string_view> cases[] = {
      {"", "only 0 bytes"},
      {"<!DOCTYPE html>", "starts with \"<!DOCTYPE"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {SafetensorsFile("{    }", "").substr(0, 10), "cut short"},
      {SafetensorsFile("{", ""), "invalid JSON"},
      {SafetensorsFile("{\"\xff\": 1}", ""), "invalid JSON"},
      {SafetensorsFile(std::string(100'000, '['), ""), "nested"},
      {SafetensorsFile("[]", ""), "found array"},
      {SafetensorsFile(R"({"a\nb": 7})", ""), "a\\x0ab: expected a dtype"},
      {SafetensorsFile(R"({"a": {"dtype": "U8", "shape": [0]}})", ""), "one of them missing"},
      {SafetensorsFile(R"({"a": {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]},
                           "a": {"dtype": "I8", "shape": [0], "data_offsets": [0, 0]}})",
                       ""),
       "a: expected one entry, found two"},
      {OneTensor(R"("U8")", "[[8]]", "[0,8]"), "not a whole number"},
      {OneTensor(R"("U8")", "[8,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]", "[0,8]"), "too many dimensions"},
      {OneTensor("7", "[8]", "[0,8]"), "expected a dtype"},
      {OneTensor(R"("U7")", "[8]", "[0,8]"), "U7"},
      {OneTensor(R"("U8")", "[-8]", "[0,8]"), "expected a dtype"},
      {OneTensor(R"("U8")", "[8]", "[8,0]"), "expected a dtype"},
      {OneTensor(R"("U8")", "[8]", "[0,18446744073709551615]"), "expected a dtype"},
      {OneTensor(R"("U8")", "[7]", "[0,8]"), "shape [7], found 8 bytes"},
      {OneTensor(R"("F4")", "[17]", "[0,8]"), "shape [17], found 8 bytes"},
      {OneTensor(R"("U8")", "[4294967296,4294967296]", "[0,0]"), "found 0 bytes"},
      {OneTensor(R"("U8")", "[7]", "[1,8]"), "expected a to start"},
      {OneTensor(R"("U8")", "[9]", "[0,9]"), "cut short"},
      {OneTensor(R"("U8")", "[7]", "[0,7]"), "bytes, found"},
  };
  DraftCheckpoint draft;
  draft.Write();
  for (const auto& [contents, words] : cases) {
    draft.folder.Write("model.safetensors", contents);
    EXPECT_TRUE(FailsWith(draft.Open(), words));
    EXPECT_TRUE(FailsWith(draft.Open(), "model.safetensors: "));
  }
}

TEST(SafetensorsTest, AcceptsScalarsAndEmptyTensors) {
  DraftCheckpoint draft;
  draft.tensors["a._extra_state"] = RandomTensor("", {0, 3}, "U8");
  draft.tensors["b._extra_state"] = RandomTensor("", {}, "I32");
  EXPECT_TRUE(IsOk(draft.WriteAndOpen()));
}

TEST(SafetensorsTest, RefusesAPipeWithoutWaiting) {
  DraftCheckpoint draft;
  draft.Write(3);
  fs::remove(draft.folder.path() / kFirstShard);
  ASSERT_EQ(mkfifo((draft.folder.path() / kFirstShard).c_str(), 0600), 0);
  EXPECT_TRUE(FailsWith(draft.Open(), "not a regular file"));
}

TEST(WeightFilesTest, NamesAMissingShardWithOrWithoutTheIndex) {
  DraftCheckpoint draft;
  draft.Write(3);
  fs::remove(draft.folder.path() / kSecondShard);
  EXPECT_TRUE(
      FailsWith(draft.Open(), fmt::format("{}: expected a file with 17 tensors", kSecondShard)));
  fs::remove(draft.folder.path() / kIndex);
  EXPECT_TRUE(FailsWith(draft.Open(), kSecondShard));
}

TEST(WeightFilesTest, SetsASecondCopyAsideWithOrWithoutTheIndex) {
  DraftCheckpoint draft;
  draft.Write(3);
  draft.folder.Write("consolidated.safetensors", "never read");
  for (int pass = 0; pass < 2; ++pass) {
    const auto checkpoint = draft.Open();
    ASSERT_TRUE(IsOk(checkpoint));
    EXPECT_EQ((*checkpoint)->warnings(),
              std::vector<std::string>{
                  "consolidated.safetensors is not used, though it may hold other weights; the "
                  "model is read from model-00001-of-00003.safetensors and its siblings"});
    fs::remove(draft.folder.path() / kIndex);
  }
}

TEST(WeightFilesTest, TheIndexChoosesBetweenTwoCopiesOfATensor) {
  DraftCheckpoint draft;
  draft.Write();
  const DraftTensor live = RandomTensor("live", {19, 12});
  fs::rename(draft.folder.path() / "model.safetensors", draft.folder.path() / "old.safetensors");
  draft.folder.Write("patch.safetensors", SafetensorsFile({{"lm_head.weight", live}}));
  EXPECT_TRUE(FailsWith(draft.Open(), "in both old.safetensors and patch.safetensors"));

  std::string index = R"({"weight_map": {"lm_head.weight": "patch.safetensors")";
  draft.tensors.erase("lm_head.weight");
  for (const auto& [name, tensor] : draft.tensors) index += ",\"" + name + "\":\"old.safetensors\"";
  draft.folder.Write("consolidated.safetensors.index.json", index + "}}");
  const auto checkpoint = draft.Open();
  ASSERT_TRUE(IsOk(checkpoint));
  HostMatrix head;
  ASSERT_TRUE(IsOk((*checkpoint)->ReadMatrix({model::kHead}, head)));
  EXPECT_EQ(BytesOf(head), live.bytes);
}

TEST(WeightFilesTest, PassesOverAnIndexOfFilesThatAreGone) {
  DraftCheckpoint draft;
  draft.folder.Write(kIndex, R"({"weight_map": {"a": "model-00001-of-00009.safetensors"}})");
  const auto checkpoint = draft.WriteAndOpen();
  ASSERT_TRUE(IsOk(checkpoint));
  EXPECT_EQ((*checkpoint)->notices().size(), 1);
}

TEST(WeightFilesTest, BelievesTheFilesOverAnIndexThatIsOlder) {
  DraftCheckpoint draft;
  draft.Write(3);
  const std::string usual = draft.Open().value()->fingerprint();
  const fs::path& folder = draft.folder.path();
  fs::rename(folder / kFirstShard, folder / "swapped");
  fs::rename(folder / kSecondShard, folder / kFirstShard);
  fs::rename(folder / "swapped", folder / kSecondShard);
  const auto checkpoint = draft.Open();
  ASSERT_TRUE(IsOk(checkpoint));
  EXPECT_EQ((*checkpoint)->fingerprint(), usual);
  ASSERT_EQ((*checkpoint)->warnings().size(), 1);
  EXPECT_TRUE((*checkpoint)->warnings()[0].ends_with("files are believed (and 33 more like it)"));
}

TEST(WeightFilesTest, AnIndexThatIsTrueSetsOtherTensorsAside) {
  DraftCheckpoint draft;
  draft.Write(3);
  fs::rename(draft.folder.path() / kIndex, draft.folder.path() / "kept");
  draft.tensors["stale.weight"] = RandomTensor("", {2});
  draft.Write(3);
  fs::rename(draft.folder.path() / "kept", draft.folder.path() / kIndex);
  const auto checkpoint = draft.Open();
  ASSERT_TRUE(IsOk(checkpoint));
  EXPECT_TRUE((*checkpoint)->notices().at(0).starts_with("set aside stale.weight"));
}

TEST(WeightFilesTest, AnIndexCannotLeaveItsFolder) {
  DraftCheckpoint draft;
  draft.Write(3);
  for (const char* file :
       {R"("../x")", R"("a/../../x")", R"("/x")", R"("")", R"("a\u0000")", "7"}) {
    draft.folder.Write(kIndex, fmt::format(R"({{"weight_map": {{"a": {}}}}})", file));
    EXPECT_TRUE(FailsWith(draft.Open(), "inside the model's folder")) << file;
  }
  draft.folder.Write(kIndex, R"({"weight_map": []})");
  EXPECT_TRUE(FailsWith(draft.Open(), "expected a weight_map"));
}

TEST(WeightFilesTest, AnIndexIsBoundedInDepthAndInFiles) {
  DraftCheckpoint draft;
  draft.Write(3);
  draft.folder.Write(kIndex, R"({"metadata": )" + std::string(1000, '['));
  EXPECT_TRUE(FailsWith(draft.Open(), "nested"));
  std::string index = R"({"weight_map": {"a": "a")";
  for (int file = 0; file < 100'000; ++file) index += fmt::format(R"(,"{0}":"{0}")", file);
  draft.folder.Write(kIndex, index + "}}");
  EXPECT_TRUE(FailsWith(draft.Open(), "at most 100000 files"));
}

TEST(WeightFilesTest, ExplainsFoldersThatAreNotCheckpoints) {
  DraftCheckpoint draft;
  EXPECT_TRUE(FailsWith(Checkpoint::Open(draft.folder.path() / "absent"), "model's folder"));
  EXPECT_TRUE(FailsWith(draft.Open(), "expected a config.json"));
  draft.Write();
  fs::rename(draft.folder.path() / "model.safetensors", draft.folder.path() / "pytorch_model.bin");
  EXPECT_TRUE(FailsWith(draft.Open(), "found pytorch_model.bin"));
}

TEST(TensorStoreTest, HoldsMoreShardsThanTheProcessHasDescriptors) {
  DraftCheckpoint draft;
  draft.Write(50);
  rlimit usual = {};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &usual), 0);
  const rlimit tight = {.rlim_cur = 24, .rlim_max = usual.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &tight), 0);
  const auto checkpoint = draft.Open();
  absl::Status status = checkpoint.status();
  for (int read = 0; read < 50 && status.ok(); ++read) {
    status = (*checkpoint)->ReadVector({"final_norm"}).status();
  }
  setrlimit(RLIMIT_NOFILE, &usual);
  EXPECT_TRUE(IsOk(status));
}

TEST(TensorStoreTest, NoticesAFileThatChangedAfterOpening) {
  DraftCheckpoint draft;
  const auto checkpoint = draft.WriteAndOpen();
  ASSERT_TRUE(IsOk(checkpoint));
  fs::resize_file(draft.folder.path() / "model.safetensors", 100);
  EXPECT_TRUE(FailsWith((*checkpoint)->ReadVector({"final_norm"}), "has changed"));
}

}  // namespace
}  // namespace conclave::checkpoint
