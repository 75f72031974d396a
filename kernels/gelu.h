// Since 1 + tanh(u) = 2 / (1 + exp(-2u)), Activation::kGeluTanh is SiLU with another logit:
// x / (1 + exp(-x * (kGeluLinear + kGeluCubic * x^2))). That form does not cancel for negative x.
#pragma once

namespace conclave::kernels {

inline constexpr float kGeluLinear = 1.5957691216057308F;  // 2 * sqrt(2 / pi)
inline constexpr float kGeluCubic = 0.07135481627260025F;  // 0.044715 times that
// Likewise for Activation::kOffsetSwiglu, which has no cubic term.
inline constexpr float kOffsetSwigluLinear = 1.702F;

}  // namespace conclave::kernels
