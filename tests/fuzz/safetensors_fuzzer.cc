// The input is the size of the data in decimal, and then the header. A length prefix would seldom
// survive a mutation, so it is added here. The input is also tried as a whole file.

#include <fcntl.h>

#include <charconv>
#include <string>

#include "checkpoint/files/safetensors.h"
#include "tests/fuzz/fuzz_target.h"
#include "tests/temporary_folder.h"

namespace conclave {
namespace {

void Read(std::string_view contents, uint64_t file_bytes) {
  static const TemporaryFolder folder;
  const std::filesystem::path path = folder.Write("model.safetensors", contents);
  std::filesystem::resize_file(path, file_bytes);
  const checkpoint::OpenFile file = checkpoint::OpenFile::Open(path, O_RDONLY).value();
  const absl::StatusOr<checkpoint::TensorsByName> tensors = checkpoint::ReadSafetensorsHeader(file);
  if (!Accepted(tensors.status())) return;

  const uint64_t data_offset = checkpoint::FindSafetensorsData(file).value();
  uint64_t covered = data_offset;
  for (const auto& [name, tensor] : *tensors) {
    CONCLAVE_CHECK(tensor.offset >= data_offset && tensor.offset <= file_bytes);
    CONCLAVE_CHECK(tensor.bytes <= file_bytes - tensor.offset);
    covered += tensor.bytes;
  }
  CONCLAVE_CHECK(covered == file_bytes);
}

void Fuzz(std::string_view input) {
  Read(input, input.size());

  uint32_t data_bytes = 0;
  const std::string_view header(std::from_chars(input.begin(), input.end(), data_bytes).ptr,
                                input.end());
  const uint64_t length = header.size();
  std::string contents(reinterpret_cast<const char*>(&length), sizeof(length));
  contents += header;
  Read(contents, contents.size() + data_bytes);
}

}  // namespace
}  // namespace conclave

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  conclave::Fuzz(conclave::AsText(data, size));
  return 0;
}
