#include "net/acceptor.h"

#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/steady_timer.hpp>
#include <spdlog/spdlog.h>

#include "base/printable.h"
#include "base/status.h"

namespace conclave::net {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;
using std::chrono::steady_clock;

// A new descriptor has the lowest free number, so that number tells how full the process is. Unlike
// a count, it covers every port, and needs nothing of the threads that serve them.
struct DescriptorBands {
  int first_surplus;
  int first_reserved;
  int limit;
};

DescriptorBands BandsOfThisProcess() {
  constexpr rlim_t kMostUsed = 1 << 16;
  constexpr int kMostKeptBack = 2048;
  rlimit files{};
  CONCLAVE_CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
  const int limit = static_cast<int>(std::min(files.rlim_cur, kMostUsed));
  const int kept_back = std::min(limit / 4, kMostKeptBack);
  return {.first_surplus = limit - kept_back,
          .first_reserved = limit - kept_back * 3 / 4,
          .limit = limit};
}

class TcpAcceptor final : public Acceptor {
 public:
  TcpAcceptor(tcp::acceptor acceptor, Callers callers, ConnectionHandler on_connection)
      : acceptor_(std::move(acceptor)),
        pause_(acceptor_.get_executor()),
        callers_(callers),
        on_connection_(std::move(on_connection)) {
    Accept();
  }

 private:
  void Accept() {
    acceptor_.async_accept([this](error_code error, tcp::socket socket) {
      if (error) {
        // Out of descriptors or of memory, most likely. Retrying at once would spin.
        pause_.expires_after(std::chrono::milliseconds(50));
        return pause_.async_wait([this](error_code) { Accept(); });
      }
      Admit(std::move(socket));
      Accept();
    });
  }

  void Admit(tcp::socket socket) {
    const bool surplus =
        callers_ == Callers::kClients && socket.native_handle() >= bands_.first_surplus;
    if (surplus) WarnNowAndThen();
    if (surplus && socket.native_handle() >= bands_.first_reserved) return;
    error_code error;
    socket.set_option(tcp::no_delay(true), error);
    socket.non_blocking(true, error);
    if (!error) on_connection_(socket.release(), surplus);
  }

  void WarnNowAndThen() {
    const steady_clock::time_point now = steady_clock::now();
    if (warned_at_ && now - *warned_at_ < std::chrono::minutes(1)) return;
    warned_at_ = now;
    spdlog::warn("turning clients away: {} connections and files are open", bands_.first_surplus);
  }

  tcp::acceptor acceptor_;
  asio::steady_timer pause_;
  const Callers callers_;
  const ConnectionHandler on_connection_;
  const DescriptorBands bands_ = BandsOfThisProcess();
  std::optional<steady_clock::time_point> warned_at_;
};

}  // namespace

int DescriptorsForStrangers(Callers callers) {
  const DescriptorBands bands = BandsOfThisProcess();
  return callers == Callers::kClients ? bands.first_surplus / 4
                                      : (bands.limit - bands.first_reserved) / 2;
}

absl::StatusOr<std::unique_ptr<Acceptor>> Acceptor::Listen(Endpoint& endpoint, Callers callers,
                                                           asio::io_context& context,
                                                           ConnectionHandler on_connection) {
  try {
    const tcp::resolver::results_type found =
        tcp::resolver(context).resolve(endpoint.host, std::to_string(endpoint.port));
    tcp::acceptor acceptor(context, found.begin()->endpoint());
    endpoint.port = acceptor.local_endpoint().port();
    return std::make_unique<TcpAcceptor>(std::move(acceptor), callers, std::move(on_connection));
  } catch (const boost::system::system_error& error) {
    return FailedPrecondition("cannot listen on {}: {}", Printable(endpoint.ToString()),
                              error.code().message());
  }
}

}  // namespace conclave::net
