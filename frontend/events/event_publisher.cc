#include "frontend/events/event_publisher.h"

#include <netdb.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <limits>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include <absl/strings/numbers.h>
#include <boost/endian/conversion.hpp>
#include <nlohmann/json.hpp>
#include <spdlog/spdlog.h>
#include <zmq_addon.hpp>

#include "base/json.h"
#include "base/mutex.h"
#include "base/printable.h"
#include "base/status.h"

namespace conclave::frontend {
namespace {

constexpr std::chrono::milliseconds kReplayDelay{100};
// Subscribers send only a topic or a sequence number.
constexpr int64_t kLargestIncomingBytes = 4096;
constexpr uint64_t kEndOfReplay = std::numeric_limits<uint64_t>::max();

struct EventBatch {
  int rank = 0;
  uint64_t number = 0;
  double seconds = 0;  // since 1970
  std::vector<CacheEvent> events;
};

OrderedJson ToMap(const CacheEvent& event, int block_tokens) {
  if (event.kind == CacheEvent::Kind::kAllCleared) return {{"type", "AllBlocksCleared"}};
  // Gateways know the first tier by this name, whatever the device.
  constexpr std::array kMedia = {"GPU", "CPU", "STORAGE"};
  const char* medium = kMedia[static_cast<size_t>(event.medium)];
  if (event.kind == CacheEvent::Kind::kRemoved) {
    return {{"type", "BlockRemoved"}, {"block_hashes", event.blocks}, {"medium", medium}};
  }
  return {{"type", "BlockStored"},
          {"block_hashes", event.blocks},
          {"parent_block_hash", event.parent ? OrderedJson(*event.parent) : OrderedJson()},
          {"token_ids", event.tokens},
          {"block_size", block_tokens},
          {"lora_id", nullptr},
          {"medium", medium},
          {"lora_name", nullptr}};
}

std::string Encode(const EventBatch& batch, int block_tokens) {
  OrderedJson events = OrderedJson::array();
  for (const CacheEvent& event : batch.events) events.push_back(ToMap(event, block_tokens));
  std::string payload;
  OrderedJson::to_msgpack(OrderedJson::array({batch.seconds, std::move(events), batch.rank}),
                          payload);
  return payload;
}

std::string BigEndian(uint64_t number) {
  boost::endian::native_to_big_inplace(number);
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string EndpointOfRank(const std::string& endpoint, int rank) {
  if (rank == 0) return endpoint;
  const size_t colon = endpoint.rfind(':');
  int port = 0;
  if (!endpoint.starts_with("tcp://") || !absl::SimpleAtoi(endpoint.substr(colon + 1), &port)) {
    return fmt::format("{}_dp{}", endpoint, rank);
  }
  return fmt::format("{}:{}", endpoint.substr(0, colon), port == 0 ? 0 : int64_t{port} + rank);
}

// ZeroMQ binds no name. The HTTP port has taken the same first address.
absl::StatusOr<std::string> FirstAddressOf(const std::string& host) {
  addrinfo* found = nullptr;
  int error = getaddrinfo(host.c_str(), nullptr, nullptr, &found);
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> addresses(found, freeaddrinfo);
  std::array<char, NI_MAXHOST> text{};
  if (error == 0) {
    error = getnameinfo(found->ai_addr, found->ai_addrlen, text.data(), text.size(), nullptr, 0,
                        NI_NUMERICHOST);
  }
  if (error != 0) return FailedPrecondition("{}: {}", Printable(host), gai_strerror(error));
  return found->ai_family == AF_INET6 ? fmt::format("[{}]", text.data()) : text.data();
}

// Any other names the subscriber, which listens.
bool IsOwnAddress(std::string_view endpoint) {
  return endpoint.starts_with("ipc://") || endpoint.starts_with("tcp://*:") ||
         endpoint.starts_with("tcp://0.0.0.0:") || endpoint.starts_with("tcp://[::]:");
}

void SendFrames(zmq::socket_t& socket, std::initializer_list<std::string_view> frames) {
  std::vector<zmq::const_buffer> buffers;
  for (const std::string_view frame : frames) buffers.emplace_back(frame.data(), frame.size());
  // Both kinds of socket drop what a slow subscriber has no room for.
  zmq::send_multipart(socket, buffers, zmq::send_flags::dontwait);
}

class ZmqPublisher final : public EventPublisher {
 public:
  ZmqPublisher(KvEventOptions options, std::string host, int rank_count, int block_tokens)
      : options_(std::move(options)),
        host_(std::move(host)),
        block_tokens_(block_tokens),
        context_(/*io_threads=*/1, /*max_sockets=*/2 * rank_count + 1),
        channels_(rank_count),
        next_numbers_(rank_count) {}

  ~ZmqPublisher() override {
    {
      const Lock lock(mutex_);
      closing_ = true;
    }
    changed_.notify_one();
    if (thread_.joinable()) thread_.join();
  }

  absl::Status Start() {
    for (int rank = 0; Channel & channel : channels_) {
      ASSIGN_OR_RETURN(channel.events,
                       OpenSocket(zmq::socket_type::pub, EndpointOfRank(options_.endpoint, rank),
                                  options_.high_water_mark));
      if (!options_.replay_endpoint.empty()) {
        // ZeroMQ learns late what has been read, so a whole replay needs twice its room.
        ASSIGN_OR_RETURN(channel.replay, OpenSocket(zmq::socket_type::router,
                                                    EndpointOfRank(options_.replay_endpoint, rank),
                                                    2 * (options_.replayed_batches + 1)));
      }
      ++rank;
    }
    thread_ = std::thread(&ZmqPublisher::Run, this);
    return absl::OkStatus();
  }

  void Publish(int rank, std::vector<CacheEvent> events) override {
    const std::chrono::duration<double> now = std::chrono::system_clock::now().time_since_epoch();
    const Lock lock(mutex_);
    const uint64_t number = next_numbers_[rank]++;
    if (std::ssize(queue_) >= options_.queued_batches) return;
    queue_.push_back({rank, number, now.count(), std::move(events)});
    changed_.notify_one();
  }

 private:
  struct Channel {
    zmq::socket_t events;
    zmq::socket_t replay;  // may be unset
    std::deque<std::pair<uint64_t, std::string>> recent;
  };

  absl::StatusOr<zmq::socket_t> OpenSocket(zmq::socket_type type, std::string endpoint,
                                           int high_water_mark) {
    const bool binds = type == zmq::socket_type::router || IsOwnAddress(endpoint);
    if (endpoint.starts_with("tcp://*:")) {
      ASSIGN_OR_RETURN(const std::string address, FirstAddressOf(host_));
      endpoint.replace(endpoint.find('*'), 1, address);
    }
    try {
      zmq::socket_t socket(context_, type);
      socket.set(zmq::sockopt::linger, 0);
      socket.set(zmq::sockopt::sndhwm, high_water_mark);
      socket.set(zmq::sockopt::maxmsgsize, kLargestIncomingBytes);
      socket.set(zmq::sockopt::ipv6, endpoint.starts_with("tcp://["));
      binds ? socket.bind(endpoint) : socket.connect(endpoint);
      return socket;
    } catch (const zmq::error_t& error) {
      return FailedPrecondition("cannot use {}: {}", Printable(endpoint), error.what());
    }
  }

  void Run() {
    while (true) {
      Lock lock(mutex_);
      changed_.wait_for(lock, kReplayDelay, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
        return closing_ || !queue_.empty();
      });
      if (closing_) return;
      const std::vector<EventBatch> batches = std::exchange(queue_, {});
      lock.unlock();
      try {
        for (const EventBatch& batch : batches) Send(batch);
        for (Channel& channel : channels_) AnswerReplay(channel);
      } catch (const zmq::error_t& error) {
        spdlog::warn("KV events were lost: {}", error.what());
      }
    }
  }

  void Send(const EventBatch& batch) {
    Channel& channel = channels_[batch.rank];
    std::string payload = Encode(batch, block_tokens_);
    SendFrames(channel.events, {options_.topic, BigEndian(batch.number), payload});
    if (!channel.replay) return;
    channel.recent.emplace_back(batch.number, std::move(payload));
    if (std::ssize(channel.recent) > options_.replayed_batches) channel.recent.pop_front();
  }

  // A request is the asker's identity, an empty frame, and the first number that it wants.
  void AnswerReplay(Channel& channel) const {
    std::vector<zmq::message_t> request;
    if (!channel.replay ||
        zmq::recv_multipart(channel.replay, std::back_inserter(request),
                            zmq::recv_flags::dontwait) != size_t{3} ||
        request.back().size() != sizeof(uint64_t)) {
      return;
    }
    const std::string_view asker = request.front().to_string_view();
    const uint64_t first = boost::endian::load_big_u64(request.back().data<uint8_t>());
    for (const auto& [number, payload] : channel.recent) {
      if (number < first) continue;
      SendFrames(channel.replay, {asker, "", options_.topic, BigEndian(number), payload});
    }
    SendFrames(channel.replay, {asker, "", "", BigEndian(kEndOfReplay), ""});
  }

  const KvEventOptions options_;
  const std::string host_;
  const int block_tokens_;
  zmq::context_t context_;
  std::vector<Channel> channels_;  // by rank; only the thread uses them once it runs

  Mutex mutex_;
  std::condition_variable changed_;
  std::vector<EventBatch> queue_ ABSL_GUARDED_BY(mutex_);
  std::vector<uint64_t> next_numbers_ ABSL_GUARDED_BY(mutex_);
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<EventPublisher>> EventPublisher::Open(const KvEventOptions& options,
                                                                     const std::string& host,
                                                                     int rank_count,
                                                                     int block_tokens) {
  auto publisher = std::make_unique<ZmqPublisher>(options, host, rank_count, block_tokens);
  RETURN_IF_ERROR(publisher->Start());
  return publisher;
}

}  // namespace conclave::frontend
