// Shows the Python tests what the formats make of one module, which is called "m".
//
//   format_probe FOLDER ROWS COLUMNS EXPERTS SECTIONS
//
// It writes each expert's sections to standard output, as float32.

#include <cstdio>
#include <string>
#include <vector>

#include "base/status.h"
#include "checkpoint/labels/label_check.h"
#include "checkpoint/manifest/ledger.h"
#include "tests/decoded_matrix.h"

namespace conclave::checkpoint {
namespace {

void Print(const HostMatrix& matrix) {
  for (int row = 0; row < matrix.format.rows; ++row) {
    const std::vector<float> values = kernels::reference::DecodeRow(matrix, row);
    std::fwrite(values.data(), sizeof(float), values.size(), stdout);
  }
}

absl::Status Run(const std::string& folder, Slice slice) {
  Findings findings;
  const TensorStore store(folder, findings);
  const FormatHints hints =
      MakeHints(ReadQuantizationLabels(folder, "", findings), &store, findings);
  Ledger ledger(store.tensors(), hints, findings);
  const Module module = ledger.FindFusedModule("m", "");
  for (slice.expert = 0; slice.expert < std::max(slice.experts, 1); ++slice.expert) {
    for (slice.section = 0; slice.section < slice.sections; ++slice.section) {
      ledger.Add({model::kGate, slice.expert, slice.section}, module, slice);
    }
  }
  const Manifest manifest = std::move(ledger).Close("probed");
  RETURN_IF_ERROR(findings.Verdict());

  HostMatrix matrix;
  for (const auto& [id, stored] : manifest) {
    RETURN_IF_ERROR(stored->Read(store, matrix));
    Print(matrix);
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace conclave::checkpoint

int main(int argc, char** argv) {
  CONCLAVE_CHECK(argc == 6);
  const absl::Status status = conclave::checkpoint::Run(argv[1], {.rows = std::stoi(argv[2]),
                                                                  .columns = std::stoi(argv[3]),
                                                                  .experts = std::stoi(argv[4]),
                                                                  .sections = std::stoi(argv[5])});
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
