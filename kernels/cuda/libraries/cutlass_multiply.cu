// The only source that includes CUTLASS. It is compiled for sm_90a alone.
#include <bit>
#include <type_traits>

#include "kernels/cuda/libraries/cutlass_multiply.h"

// clang-format off: CUTLASS's headers do not include all that they use.
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/version.h>
// clang-format on

namespace conclave::kernels::cuda {
namespace {

using cutlass::arch::OpClassTensorOp;
using cutlass::arch::Sm90;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

using Code = cutlass::float_e4m3_t;
using Bfloat16 = cutlass::bfloat16_t;

template <typename In>
using Tile = cute::Shape<cute::_128, cute::_128, cute::Int<128 / int{sizeof(In)}>>;
// Two blocks share each load of activations.
using Cluster = cute::Shape<cute::_1, cute::_2, cute::_1>;
// With a row's scales together, their place does not depend on where its problem starts.
using Scales = cutlass::detail::Sm90BlockwiseScaleConfig<1, 128, 128, cute::GMMA::Major::K,
                                                         cute::GMMA::Major::K>;

template <typename In>
struct Operands {
  using InLayout = RowMajor*;
  using WeightLayout = ColumnMajor*;
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
};

template <>
struct Operands<Code> {
  using InLayout = cute::tuple<RowMajor*, Scales::LayoutSFA*>;
  using WeightLayout = cute::tuple<ColumnMajor*, Scales::LayoutSFB*>;
  using Schedule = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperativeFP8Blockwise;
};

template <typename In, typename Out>
using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, Tile<In>, Cluster, cutlass::epilogue::collective::EpilogueTileAuto,
    float, float, void, RowMajor*, 16 / sizeof(Out), Out, RowMajor*, 16 / sizeof(Out),
    cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative>::CollectiveOp;

template <typename In, typename Out>
using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
    Sm90, OpClassTensorOp, In, typename Operands<In>::InLayout, 16 / sizeof(In), In,
    typename Operands<In>::WeightLayout, 16 / sizeof(In), float, Tile<In>, Cluster,
    cutlass::gemm::collective::StageCountAutoCarveout<int{
        sizeof(typename Epilogue<In, Out>::SharedStorage)}>,
    typename Operands<In>::Schedule>::CollectiveOp;

using Shape = cute::Shape<int, int, int>;
using Stride = cute::Stride<int64_t, cute::_1, cute::_0>;
template <typename In, typename Out>
using Kernel = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<Shape>,
                                                    Mainloop<In, Out>, Epilogue<In, Out>>;

// Our kernels write these as plain numbers.
static_assert(std::bit_cast<Shape>(ProblemShape{.rows = 1, .outputs = 2, .inputs = 3}) ==
              Shape{1, 2, 3});
static_assert(cute::get<0>(std::bit_cast<Stride>(int64_t{5})) == 5);
// This release works the scales' layouts out from the shapes, and never reads those it is given.
static_assert(CUTLASS_MAJOR == 4 && CUTLASS_MINOR == 2);

template <typename In, typename Out>
const char* MultiplyInto(cudaStream_t stream, int multiprocessors, Scratch workspace,
                         const GroupedProblems& problems) {
  using Multiply = cutlass::gemm::device::GemmUniversalAdapter<Kernel<In, Out>>;
  typename Multiply::Arguments arguments{};
  arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  arguments.problem_shape = {problems.count, reinterpret_cast<Shape*>(problems.shapes), nullptr};
  arguments.mainloop.ptr_A = reinterpret_cast<const In**>(problems.in);
  arguments.mainloop.dA = reinterpret_cast<Stride*>(problems.in_strides);
  arguments.mainloop.ptr_B = reinterpret_cast<const In**>(problems.weights);
  arguments.mainloop.dB = reinterpret_cast<Stride*>(problems.in_strides);
  if constexpr (std::is_same_v<In, Code>) {
    arguments.mainloop.ptr_SFA = problems.in_scales;
    arguments.mainloop.ptr_SFB = problems.weight_scales;
  }
  arguments.epilogue.thread.alpha = 1;
  arguments.epilogue.thread.beta = 0;
  arguments.epilogue.ptr_D = reinterpret_cast<Out**>(problems.out);
  arguments.epilogue.dD = reinterpret_cast<Stride*>(problems.out_strides);
  arguments.hw_info.sm_count = multiprocessors;

  if (Multiply::get_workspace_size(arguments) > workspace.bytes) return "it needs more workspace";
  Multiply multiply;
  cutlass::Status status = Multiply::can_implement(arguments);
  if (status == cutlass::Status::kSuccess) status = multiply.run(arguments, workspace.data, stream);
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}

}  // namespace

const char* MultiplyWithCutlass(cudaStream_t stream, int multiprocessors, Scratch workspace,
                                const GroupedProblems& problems) {
  const bool wide = problems.has_float32_out;
  const auto multiply =
      problems.is_float8
          ? (wide ? MultiplyInto<Code, float> : MultiplyInto<Code, Bfloat16>)
          : (wide ? MultiplyInto<Bfloat16, float> : MultiplyInto<Bfloat16, Bfloat16>);
  return multiply(stream, multiprocessors, workspace, problems);
}

}  // namespace conclave::kernels::cuda
