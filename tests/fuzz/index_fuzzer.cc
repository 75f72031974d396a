// The input is a model.safetensors.index.json.

#include "checkpoint/files/weight_files.h"
#include "tests/fuzz/fuzz_target.h"
#include "tests/temporary_folder.h"

namespace conclave {
namespace {

void Fuzz(std::string_view input) {
  static const TemporaryFolder folder;
  const std::string index = folder.Write("model.safetensors.index.json", input).filename();
  const absl::StatusOr<checkpoint::WeightFiles> files =
      checkpoint::ChooseWeightFiles({index}, folder.path());
  if (!Accepted(files.status())) return;
  for (const std::string& name : files->names) {
    // As the system would see it, up to the first NUL.
    const std::filesystem::path path = name.substr(0, name.find(char{0}));
    CONCLAVE_CHECK(!path.empty() && path.is_relative() && *path.lexically_normal().begin() != "..");
  }
}

}  // namespace
}  // namespace conclave

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  conclave::Fuzz(conclave::AsText(data, size));
  return 0;
}
