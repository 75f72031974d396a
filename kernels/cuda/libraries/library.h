// The kinds of work that a library can take over from the own kernels. None is batch-invariant.
// This header needs no CUDA toolkit.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace conclave::kernels {

enum class Library : uint8_t {
  kDense,
  kFloat8Dense,
  kBfloat16Experts,
  kFloat8Experts,
  kMxfp4Experts,
  kFourBitExperts,
  kGqaPrefill,
  kGqaDecode,
  kFloat8GqaDecode,
  kMlaPrefill,
  kMlaDecode,
  kFloat8MlaDecode,
};

struct LibraryNames {
  Library library;
  std::string_view key;  // in commands and file names
  std::string_view work;
  std::string_view maker;
  bool needs_hopper;
};

inline constexpr std::array<LibraryNames, 12> kLibraries{{
    {Library::kDense, "dense", "bfloat16 dense layers", "cuBLASLt", false},
    {Library::kFloat8Dense, "fp8-dense", "FP8 dense layers", "cuBLASLt", true},
    {Library::kBfloat16Experts, "experts", "bfloat16 experts", "CUTLASS", true},
    {Library::kFloat8Experts, "fp8-experts", "FP8 experts", "CUTLASS", true},
    {Library::kMxfp4Experts, "mxfp4-experts", "MXFP4 experts", "CUTLASS", true},
    {Library::kFourBitExperts, "4-bit-experts", "4-bit experts", "CUTLASS", true},
    {Library::kGqaPrefill, "gqa-prefill", "GQA prefills", "FlashInfer", true},
    {Library::kGqaDecode, "gqa-decode", "GQA decode steps", "FlashInfer", true},
    {Library::kFloat8GqaDecode, "fp8-gqa-decode", "FP8 GQA decode steps", "FlashInfer", true},
    {Library::kMlaPrefill, "mla-prefill", "MLA prefills", "FlashInfer", true},
    {Library::kMlaDecode, "mla-decode", "MLA decode steps", "FlashInfer", true},
    {Library::kFloat8MlaDecode, "fp8-mla-decode", "FP8 MLA decode steps", "FlashInfer", true},
}};

constexpr const LibraryNames& NamesOf(Library library) {
  return kLibraries[static_cast<size_t>(library)];
}

constexpr bool IsHopper(int major, int minor) { return major == 9 && minor == 0; }

constexpr bool RunsOn(Library library, bool is_hopper) {
  return is_hopper || !NamesOf(library).needs_hopper;
}

// Which libraries a device uses. At first that is none.
class LibraryGates {
 public:
  void Admit(Library library) { admitted_[static_cast<size_t>(library)] = true; }
  bool admits(Library library) const { return admitted_[static_cast<size_t>(library)]; }

  // A library takes only the jobs that suit it, so a trial must know that it took some.
  void CountJob() { ++jobs_; }
  uint64_t jobs() const { return jobs_; }

 private:
  std::array<bool, kLibraries.size()> admitted_{};
  uint64_t jobs_ = 0;
};

}  // namespace conclave::kernels
