// A format is one way to store a matrix in tensors. It recognises a module from the tensor headers
// and converts it, without loss, to an encoding. To add one, write a file that defines its
// Recognizer, declare that below, and list it in format.cc.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "base/matrix_format.h"
#include "checkpoint/files/safetensors.h"
#include "checkpoint/files/tensor_store.h"

namespace conclave::checkpoint {

inline constexpr std::string_view kFloatTypes = "F32, BF16, F16";

// The tensors under one module's name, by suffix: "weight", or "qweight" with "scales".
struct Module {
  struct Part {
    std::string_view suffix;
    std::string_view name;
    const Tensor* tensor = nullptr;
  };

  std::string name;
  std::vector<Part> parts;

  // Null when there is no such part.
  const Part* Find(std::string_view suffix) const;
  bool Has(std::string_view suffix) const { return Find(suffix) != nullptr; }
  // `types` is a list such as "U8, I8".
  bool Has(std::string_view suffix, std::string_view types) const;
  // The same text as `name`, but valid for as long as the tensors are. The module must have a part.
  std::string_view LastingName() const { return parts.front().name.substr(0, name.size()); }
};

// Which matrix of a module is wanted, and the size that the model expects of it.
struct Slice {
  int rows = 0;
  int columns = 0;
  // A fused module stacks `experts` experts, each of `sections` matrices one above the other.
  int experts = 0;  // 0 when the module is one matrix
  int expert = 0;
  int sections = 1;
  int section = 0;
  bool transposed = false;  // whether each expert is stored with its inputs as rows
  bool alternates = false;  // whether two sections take the rows in turn instead

  // The rows of all of one expert's sections, and where this section starts among them.
  uint64_t all_rows() const { return static_cast<uint64_t>(rows) * sections; }
  uint64_t first_row() const { return static_cast<uint64_t>(rows) * section; }
  // The shape that the whole module has when nothing is packed.
  Shape ModuleShape() const;
};

// What headers leave open. A hint is used only where it fits the tensors' shapes.
struct FormatHints {
  int group_size = 0;
  int block_rows = 0;
  int block_columns = 0;
  int gptq_version = 1;  // version 1 stores zero points less one; 0 if nothing tells
  bool written_by_gptqmodel = false;
  bool has_unpacked_zero_points = false;
  bool saved_uncompressed = false;      // whether a float weight beside a scale is whole as it is
  const TensorStore* values = nullptr;  // null when only the headers are at hand
};

struct FormatName {
  std::string_view text;    // for people, such as "AutoAWQ GEMM"; empty for plain floats
  std::string_view labels;  // what configs and --quantization call it, such as "fp8, modelopt"
};

// A matrix whose tensors have been found and checked. It points into the TensorStore.
class StoredMatrix {
 public:
  virtual ~StoredMatrix() = default;

  virtual MatrixFormat format() const = 0;
  virtual FormatName format_name() const = 0;
  virtual std::string_view module_name() const = 0;
  // The tensors that it is read from. The manifest accounts for the module's others.
  virtual std::vector<const Tensor*> tensors() const = 0;
  // Reads no other expert's bytes.
  virtual absl::Status Read(const TensorStore& store, HostMatrix& out) const = 0;
};

// Returns null when the module is not in this format, and an error when it is but cannot be
// loaded. The error is a whole fault; those with the same code are counted together.
using Recognized = absl::StatusOr<std::unique_ptr<StoredMatrix>>;
using Recognizer = Recognized(const Module&, const Slice&, const FormatHints&);

Recognizer RecognizeAwqGemm;
Recognizer RecognizeAwqGemv;
Recognizer RecognizeBitsandbytes;
Recognizer RecognizeFloats;
Recognizer RecognizeFp4;
Recognizer RecognizeGptq;
Recognizer RecognizeMarlin;
Recognizer RecognizePackedIntegers;
Recognizer RecognizeScaledBytes;
// Knows some other formats only well enough to refuse them by name.
Recognizer RefuseUnimplemented;

// Asks each format in turn. The result is never null.
Recognizer RecognizeMatrix;

// A tensor of any shape as a matrix of one row, or null if it does not hold plain floats. With
// several `sections`, the row is only one of so many equal parts.
std::unique_ptr<StoredMatrix> FloatRow(const Tensor& tensor, int sections = 1, int section = 0);
// The same for the bits of 64-bit integers, each as two floats.
std::unique_ptr<StoredMatrix> IntegerBitsRow(const Tensor& tensor);
// The same for a tensor of integers, which are read as float32. That holds them exactly, since
// reading fails unless each is one of `experts`. `name` must last as long as the tensor.
Recognized ExpertNumberRow(std::string_view name, const Tensor& tensor, int experts);

// Some rows of a matrix that holds plain floats.
absl::Status ReadFloatRows(const StoredMatrix& matrix, const TensorStore& store, int first,
                           int count, HostMatrix& out);

// The faults that all formats share.
absl::Status MissingTensor(std::string_view name, const Shape& expected);
absl::Status MissingCompanion(const Module& module, std::string_view suffix);
absl::Status MisshapenTensor(std::string_view name, const Shape& expected, const Tensor& found);
absl::Status MistypedTensor(std::string_view name, const Tensor& found,
                            std::string_view expected = kFloatTypes);
absl::Status UnimplementedFormat(std::string_view name, std::string_view format);

}  // namespace conclave::checkpoint
