#pragma once

#include "checkpoint/config.h"

namespace conclave {

// Warns of each setting about positions that has not been read, unless using it would change
// nothing. Call it on the text model's config, once all of the model's ropes have been read.
void WarnOfUnusedRopeKeys(const Config& config);

}  // namespace conclave
