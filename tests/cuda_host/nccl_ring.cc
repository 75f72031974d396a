#include "tests/cuda_host/nccl_ring.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "base/narrow_float.h"
#include "tests/cuda_host/memory.h"
#include "tests/cuda_host/violation.h"

namespace conclave::kernels::cuda_host {
namespace {

template <typename Value, typename Add>
void AddEach(const std::byte* terms, std::span<std::byte> sums, Add add) {
  for (size_t at = 0; at < sums.size(); at += sizeof(Value)) {
    Value values[2];
    std::memcpy(&values[0], &sums[at], sizeof(Value));
    std::memcpy(&values[1], terms + at, sizeof(Value));
    const auto sum = static_cast<Value>(add(values[0], values[1]));
    std::memcpy(&sums[at], &sum, sizeof(Value));
  }
}

void AddTo(std::span<std::byte> sums, const std::byte* terms, ncclDataType_t type) {
  switch (type) {
    case ncclUint8:
      return AddEach<uint8_t>(terms, sums, std::plus());
    case ncclBfloat16:
      return AddEach<uint16_t>(terms, sums, [](uint16_t a, uint16_t b) {
        return FloatToBfloat16(Bfloat16ToFloat(a) + Bfloat16ToFloat(b));
      });
    default:
      Violation("the harness does not add NCCL type {}", static_cast<int>(type));
  }
}

}  // namespace

void Collective::Check(int rank, int size) const {
  const auto* const part = static_cast<const std::byte*>(gathers ? send : receive);
  const auto* const all = static_cast<const std::byte*>(gathers ? receive : send);
  CheckAllocated("an NCCL buffer", part, part_bytes());
  CheckAllocated("an NCCL buffer", all, size * part_bytes());
  const bool overlap = part + part_bytes() > all && part < all + size * part_bytes();
  if (overlap && part != all + rank * part_bytes()) {
    Violation("the buffers of {} may overlap only in the rank's own part", name());
  }
}

void RunCollective(Links links, const std::vector<int>& ring, const Collective& collective,
                   bool captured) {
  const int size = static_cast<int>(ring.size());
  const auto place = static_cast<int>(std::ranges::find(ring, links.mesh.rank()) - ring.begin());
  const auto rank_behind = [&](int steps) { return ring[(place + size - steps % size) % size]; };
  const size_t bytes = collective.part_bytes();
  const auto* const input = static_cast<const std::byte*>(collective.send);
  auto* const output = static_cast<std::byte*>(collective.receive);

  // A gathered part starts at its own rank. A sum starts one further on, so that it ends there.
  const std::byte* const first = collective.gathers ? input : input + rank_behind(1) * bytes;
  std::vector<std::byte> held(first, first + bytes);
  std::vector<std::byte> arriving(bytes);
  if (collective.gathers) std::ranges::copy(held, output + rank_behind(0) * bytes);
  for (int step = 1; step < size; ++step) {
    const auto transfer = [&](bool sends, int peer, std::vector<std::byte>& buffer) {
      return Transfer{
          sends, peer, buffer.data(), collective.count, collective.type, collective.name()};
    };
    if (!RunGroup(links,
                  {transfer(true, rank_behind(size - 1), held),
                   transfer(false, rank_behind(1), arriving)},
                  captured)) {
      return;
    }
    held.swap(arriving);
    if (collective.gathers) {
      std::ranges::copy(held, output + rank_behind(step) * bytes);
    } else {
      AddTo(held, input + rank_behind(step + 1) * bytes, collective.type);
    }
  }
  if (!collective.gathers) std::ranges::copy(held, output);
}

}  // namespace conclave::kernels::cuda_host
