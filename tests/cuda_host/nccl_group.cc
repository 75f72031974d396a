#include "tests/cuda_host/nccl_group.h"

#include <atomic>
#include <cstring>
#include <string_view>

#include "tests/cuda_host/nccl_traffic.h"
#include "tests/cuda_host/violation.h"

namespace conclave::kernels::cuda_host {
namespace {

std::atomic<uint64_t> sent_bytes = 0;
std::atomic<uint64_t> network_bytes = 0;

// Lists one direction's transfers with a peer. The peer's list for the other must be the same.
std::string Describe(const std::vector<Transfer>& transfers, int peer, bool sends) {
  std::string text;
  for (const Transfer& transfer : transfers) {
    if (transfer.peer != peer || transfer.sends != sends) continue;
    text += fmt::format("{}[{} of type {}]", transfer.collective, transfer.count,
                        static_cast<int>(transfer.type));
  }
  return text.empty() ? "nothing" : text;
}

const char* DescribeMode(bool captured) { return captured ? "captured" : "eager"; }

// A message is three lines (mode, sends, receives) and then the data.
std::string Compose(const std::vector<Transfer>& transfers, int peer, bool captured) {
  std::string message =
      fmt::format("{}\n{}\n{}\n", DescribeMode(captured), Describe(transfers, peer, true),
                  Describe(transfers, peer, false));
  for (const Transfer& transfer : transfers) {
    if (transfer.peer != peer || !transfer.sends || transfer.count == 0) continue;
    message.append(static_cast<const char*>(transfer.buffer), transfer.bytes());
  }
  return message;
}

std::string_view TakeLine(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(line.size() + 1);
  return line;
}

void CheckMatch(int sender, std::string_view sent, int receiver, std::string_view expected) {
  if (sent == expected) return;
  Violation(
      "sends and receives must match in count, type and order: rank {} sends {}, "
      "but rank {} receives {}",
      sender, sent, receiver, expected);
}

}  // namespace

NcclTraffic TakeNcclTraffic() { return {sent_bytes.exchange(0), network_bytes.exchange(0)}; }

size_t BytesOf(ncclDataType_t type) {
  switch (type) {
    case ncclInt8:
    case ncclUint8:
      return 1;
    case ncclFloat16:
    case ncclBfloat16:
      return 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
      return 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
      return 8;
    default:
      Violation("the harness has no NCCL type {}", static_cast<int>(type));
  }
}

bool RunGroup(Links links, const std::vector<Transfer>& transfers, bool captured) {
  Mesh& mesh = links.mesh;
  Mesh::Messages messages;
  for (const Transfer& transfer : transfers) {
    messages[transfer.peer];
    if (!transfer.sends || transfer.peer == mesh.rank()) continue;
    sent_bytes += transfer.bytes();
    if (links.remote_peers.contains(transfer.peer)) network_bytes += transfer.bytes();
  }
  for (auto& [peer, message] : messages) message = Compose(transfers, peer, captured);
  const std::optional<Mesh::Messages> replies = mesh.Swap(messages);
  if (!replies) return false;

  for (const auto& [peer, reply] : *replies) {
    std::string_view rest = reply;
    if (const std::string_view mode = TakeLine(rest); mode != DescribeMode(captured)) {
      Violation("ranks must agree on whether an operation is captured: rank {} is {}, rank {} {}",
                mesh.rank(), DescribeMode(captured), peer, mode);
    }
    CheckMatch(peer, TakeLine(rest), mesh.rank(), Describe(transfers, peer, false));
    CheckMatch(mesh.rank(), Describe(transfers, peer, true), peer, TakeLine(rest));
    for (const Transfer& transfer : transfers) {
      if (transfer.peer != peer || transfer.sends || transfer.count == 0) continue;
      std::memcpy(transfer.buffer, rest.data(), transfer.bytes());
      rest.remove_prefix(transfer.bytes());
    }
  }
  return true;
}

}  // namespace conclave::kernels::cuda_host
