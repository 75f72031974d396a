// The families that are implemented.
#pragma once

#include <span>

#include "model/common/family.h"

namespace conclave::model {

std::span<const Family> AllFamilies();

}  // namespace conclave::model
