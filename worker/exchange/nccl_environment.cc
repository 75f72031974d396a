#include "worker/exchange/nccl_environment.h"

#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <optional>

#include <spdlog/spdlog.h>

#include "worker/host/host.h"

namespace conclave::worker {
namespace {

constexpr const char* kInterfaceVariable = "NCCL_SOCKET_IFNAME";

std::string Variable(const char* name, const std::string& if_empty = "") {
  const char* value = std::getenv(name);
  return value == nullptr || *value == '\0' ? if_empty : value;
}

// NCCL fills in from these files only the variables that are unset.
bool ConfigFileNamesInterface() {
  for (const std::string& path : {Variable("NCCL_CONF_FILE", Variable("HOME") + "/.nccl.conf"),
                                  std::string("/etc/nccl.conf")}) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      if (line.starts_with(fmt::format("{}=", kInterfaceVariable))) return true;
    }
  }
  return false;
}

}  // namespace

void PrepareNcclEnvironment(bool shares_card) {
  // Registering a captured buffer waits for an answer from each peer on this machine, and a capture
  // cannot be abandoned meanwhile; those peers cannot use memory from cudaMalloc anyway. And a
  // blocking communicator cannot be aborted while it connects.
  for (const char* name : {"NCCL_GRAPH_REGISTER", "NCCL_COMM_BLOCKING"}) {
    if (Variable(name, "0") != "0") {
      spdlog::warn("{} is turned off, since it lets one hung rank hang the others", name);
    }
    setenv(name, "0", /*overwrite=*/1);
  }
  // NCCL connects each algorithm when some size first chooses it, which may be during a capture,
  // and each takes its own buffers and its own share of the proxy's pool.
  if (Variable("NCCL_ALGO", "Ring") != "Ring") {
    spdlog::warn("NCCL_ALGO is set to Ring, the one algorithm that the exchange has room for");
  }
  setenv("NCCL_ALGO", "Ring", /*overwrite=*/1);
  // Changing a variable moves no other, so it is safe beside threads where adding one is not.
  if (!ConfigFileNamesInterface()) setenv(kInterfaceVariable, "", /*overwrite=*/0);
  if (!shares_card) return;
  setenv("NCCL_HOSTID", fmt::format("{}-{}", HostName(), getpid()).c_str(), /*overwrite=*/1);
  setenv("NCCL_NET", "Socket", /*overwrite=*/0);
}

void ChooseNcclInterface(const std::string& address) {
  const char* chosen = std::getenv(kInterfaceVariable);
  if (chosen == nullptr || *chosen != '\0') return;
  // Without the sign, the name would be a prefix.
  if (const std::optional<std::string> name = InterfaceWithAddress(address)) {
    setenv(kInterfaceVariable, ("=" + *name).c_str(), /*overwrite=*/1);
  }
}

std::string NcclHost() { return Variable("NCCL_HOSTID", HostName()); }

}  // namespace conclave::worker
