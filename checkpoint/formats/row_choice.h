// Makes a matrix of some of another's rows. It keeps the encoding, and loses nothing.
#pragma once

#include <memory>
#include <span>

#include "base/matrix_format.h"
#include "checkpoint/formats/format.h"
#include "model/common/declarations.h"

namespace conclave::checkpoint {

// The runs' rows, end to end. Runs that begin or end inside a block of scales give finer blocks.
MatrixFormat FormatOfRows(const MatrixFormat& whole, std::span<const model::RowRuns> runs);
void ChooseRows(const HostMatrix& whole, std::span<const model::RowRuns> runs, HostMatrix& out);

// Every other row of `whole`, from row `first` on. Reading it reads them all.
std::unique_ptr<StoredMatrix> AlternateRows(std::unique_ptr<StoredMatrix> whole, int first);

}  // namespace conclave::checkpoint
