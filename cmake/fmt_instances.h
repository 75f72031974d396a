// libfmt 9 holds its formatting code compiled, and its header does not say so, because clang and
// GCC give the function different names. Every file that logs would compile it again.
#pragma once

#include <fmt/format.h>

#if FMT_VERSION / 100 == 901 && !defined(__clang__)
extern template void fmt::detail::vformat_to(fmt::detail::buffer<char>&, fmt::string_view,
                                             fmt::format_args, fmt::detail::locale_ref);
#endif
