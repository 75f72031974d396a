#include "worker/host/host.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>
#include <thread>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/udp.hpp>

#include "base/printable.h"
#include "base/status.h"
#include "worker/host/cgroup.h"

namespace conclave::worker {
namespace {

using boost::asio::ip::udp;

// Empty if the name is unknown.
udp::resolver::results_type Resolve(boost::asio::io_context& context, const std::string& host,
                                    const std::string& port) {
  boost::system::error_code unknown;
  return udp::resolver(context).resolve(host, port, unknown);
}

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

absl::StatusOr<std::string> LocalAddressTowards(const std::string& host_and_port) {
  const size_t colon = host_and_port.rfind(':');
  std::string host = host_and_port.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);

  boost::asio::io_context context;
  for (const udp::endpoint remote : Resolve(context, host, host_and_port.substr(colon + 1))) {
    // Connecting a datagram socket only looks the route up.
    udp::socket probe(context);
    boost::system::error_code error;
    if (!probe.connect(remote, error)) return probe.local_endpoint().address().to_string();
  }
  return FailedPrecondition("cannot tell which local address reaches {}; set --advertise-address",
                            Printable(host_and_port));
}

std::optional<std::string> InterfaceWithAddress(const std::string& address) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> interfaces(first, freeifaddrs);
  boost::asio::io_context context;
  for (const udp::endpoint wanted : Resolve(context, address, "0")) {
    for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
      if (each->ifa_addr != nullptr && InNumbers(each->ifa_addr) == InNumbers(wanted.data())) {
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
