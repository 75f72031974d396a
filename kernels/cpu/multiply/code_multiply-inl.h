// Multiplies activations by a quantized matrix. A row or two take the weights as they are decoded;
// for more, each chunk is decoded once and goes through the register tiles. Both add the same
// terms in the same order.
//
// Highway includes this once per instruction set.
#if defined(CONCLAVE_CODE_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef CONCLAVE_CODE_MULTIPLY_INL_H
#undef CONCLAVE_CODE_MULTIPLY_INL_H
#else
#define CONCLAVE_CODE_MULTIPLY_INL_H
#endif

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/cpu/multiply/code_panels-inl.h"
#include "kernels/cpu/scratch.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {

// A sink for CodeReader, which adds a chunk's terms to the sums of `product`.
template <int RowCount>
struct RunningSums {
  const Product& product;

  struct Registers {
    const Product& product;
    const float* rows[RowCount];
    Vector sums[RowCount][kCodePanelVectors];

    HWY_INLINE void Take(ptrdiff_t column, int vector, Vector weights) {
      CONCLAVE_UNROLL for (int row = 0; row < RowCount; ++row) {
        sums[row][vector] = hn::MulAdd(Splat(rows[row][column]), weights, sums[row][vector]);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3
        // Otherwise GCC decodes all of a quad first, and keeps the sums on the stack.
        asm volatile("" : "+v"(sums[row][vector].raw));
#endif
      }
    }

    HWY_INLINE void End() const {
      CONCLAVE_UNROLL for (int row = 0; row < RowCount; ++row) {
        CONCLAVE_UNROLL for (int vector = 0; vector < kCodePanelVectors; ++vector) {
          Store(sums[row][vector], product.sums + row * product.stride + vector * kLanes);
        }
      }
    }
  };

  HWY_INLINE Registers Begin() const {
    Registers registers{product};
    CONCLAVE_UNROLL for (int row = 0; row < RowCount; ++row) {
      registers.rows[row] = product.rows[row];
      CONCLAVE_UNROLL for (int vector = 0; vector < kCodePanelVectors; ++vector) {
        const float* sums = product.sums + row * product.stride + vector * kLanes;
        registers.sums[row][vector] = product.resume ? Load(sums) : Splat(0);
      }
    }
    return registers;
  }
};

// Points `rows` at copies in the order of a matrix's columns, with zeros for its padding. They last
// until the thread's next call.
inline void ArrangeInputs(std::span<const float*> rows, const int32_t* order, int columns) {
  thread_local std::vector<float> copies;
  // One more cache line, so that the rows fall into different sets.
  const size_t stride = RoundUp(columns, kCodeRun) + 16;
  float* copy = Room(copies, rows.size() * stride).data();
  for (const float*& row : rows) {
    if (order == nullptr) {
      std::copy_n(row, columns, copy);
    } else {
      const float* from = row;
      CONCLAVE_UNROLL for (int column = 0; column < columns; ++column) {
        copy[column] = from[order[column]];
      }
    }
    std::fill_n(copy + columns, kCodeRun, 0.0F);
    row = copy;
    copy += stride;
  }
}

// Points at copies of the first `columns` of `rows`, times the panel's block scales. They last
// until the thread's next call.
inline std::span<const float* const> ScaleInputs(std::span<const float* const> rows, int columns,
                                                 const CodeReader& reader, int panel) {
  thread_local std::vector<float> copies;
  thread_local std::vector<const float*> pointers;
  const size_t stride = RoundUp(columns, kLineFloats) + kLineFloats;
  float* copy = AlignedRoom(copies, rows.size() * stride);
  const std::span<const float*> scaled = Room(pointers, rows.size());
  for (size_t row = 0; row < rows.size(); ++row, copy += stride) {
    reader.ScaleInputs(panel, rows[row], copy);
    scaled[row] = copy;
  }
  return scaled;
}

// `read` gives a chunk of one panel to a sink.
template <typename Read>
HWY_INLINE void MultiplyChunk(Read read, const Product& product, DecodedChunk& chunk) {
  if (product.rows.size() == 1) return read(RunningSums<1>{product});
  if (product.rows.size() == 2) return read(RunningSums<2>{product});
  read(DecodedChunk::Sink{chunk.values});
  Multiply(chunk, product);
}

// sums[row * stride + output] = the product of inputs[row] with each output of `panels`. It moves
// the pointers in `inputs`.
inline void MultiplyCodes(const Matrix& matrix, Range panels, std::span<const float*> inputs,
                          float* sums, int stride) {
  CodeReader reader(matrix);
  DecodedChunk chunk;
  const int columns = matrix.format.columns;
  if (matrix.format.group.is_permuted || columns % kCodeRun != 0) {
    ArrangeInputs(inputs, InputOrderOf(matrix), columns);
  }
  // Weights that are neither stored nor scaled can be read a whole panel at a time.
  const int step =
      reader.has_block_scales() && inputs.size() <= 2 ? RoundUp(columns, kCodeRun) : kChunkColumns;
  for (int first = 0; first < columns; first += step) {
    Product product{.rows = inputs,
                    .groups = {0, DecodedChunk::kGroups},
                    .steps = {0, reader.Seek(first, step)},
                    .sums = sums,
                    .stride = stride,
                    .resume = first > 0};
    for (int panel = panels.begin; panel < panels.end; ++panel, product.sums += kCodePanelRows) {
      if (reader.has_block_scales()) {
        // Decoding FP8 is bound by arithmetic, and a row has far fewer inputs than weights.
        if (panel == panels.begin || reader.StartsBlock(panel)) {
          product.rows = ScaleInputs(inputs, product.steps.end, reader, panel);
        }
        MultiplyChunk([&](auto sink) HWY_ATTR { reader.ReadUnscaled(panel, sink); }, product,
                      chunk);
      } else {
        MultiplyChunk([&](auto sink) HWY_ATTR { reader.Read(panel, sink); }, product, chunk);
      }
    }
    for (const float*& input : inputs) input += product.steps.end;
  }
}

}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
