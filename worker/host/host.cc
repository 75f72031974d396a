#include "worker/host/host.h"

#include <ifaddrs.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "base/printable.h"
#include "base/status.h"
#include "worker/host/cgroup.h"

namespace conclave::worker {
namespace {

// Empty unless it is an internet address.
std::string InNumbers(const sockaddr* address) {
  const socklen_t length =
      address->sa_family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

}  // namespace

std::string HostName() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return Printable(name.data());
}

uint64_t HostMemoryBytes() {
  const uint64_t bytes = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  return std::min(bytes, ReadCgroupLimits().memory_bytes.value_or(bytes));
}

int HostCores() {
  cpu_set_t allowed;
  const uint64_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                             ? CPU_COUNT(&allowed)
                             : std::thread::hardware_concurrency();
  const uint64_t quota = ReadCgroupLimits().cores.value_or(cores);
  return static_cast<int>(std::max<uint64_t>(std::min(cores, quota), 1));
}

AddressList Resolve(const std::string& host, const std::string& port, int flags) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  getaddrinfo(host.c_str(), port.c_str(), &hints, &found);
  return {found, freeaddrinfo};
}

absl::StatusOr<std::string> LocalAddressTowards(const std::string& host_and_port) {
  const size_t colon = host_and_port.rfind(':');
  std::string host = host_and_port.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);

  const AddressList found = Resolve(host, host_and_port.substr(colon + 1));
  for (const addrinfo* remote = found.get(); remote != nullptr; remote = remote->ai_next) {
    // Connecting a datagram socket only looks the route up.
    const int probe = socket(remote->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (probe < 0) continue;
    sockaddr_storage storage{};
    auto* local = reinterpret_cast<sockaddr*>(&storage);
    socklen_t length = sizeof(storage);
    const bool routed = connect(probe, remote->ai_addr, remote->ai_addrlen) == 0 &&
                        getsockname(probe, local, &length) == 0;
    close(probe);
    if (routed) return InNumbers(local);
  }
  return FailedPrecondition("cannot tell which local address reaches {}; set --advertise-address",
                            Printable(host_and_port));
}

std::optional<std::string> InterfaceWithAddress(const std::string& address) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> interfaces(first, freeifaddrs);
  const AddressList found = Resolve(address, "0");
  for (const addrinfo* wanted = found.get(); wanted != nullptr; wanted = wanted->ai_next) {
    for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr != nullptr && InNumbers(each->ifa_addr) == InNumbers(wanted->ai_addr)) {
        return each->ifa_name;
      }
    }
  }
  return std::nullopt;
}

void KillThisProcess() {
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  std::raise(SIGKILL);
  // The first process of a container is deaf to its own signals.
  std::_Exit(128 + SIGKILL);
}

}  // namespace conclave::worker
