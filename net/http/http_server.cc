#include "net/http/http_server.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include "base/status.h"
#include "net/acceptor.h"
#include "net/client_limits.h"
#include "net/http/cors.h"
#include "net/http/output_queue.h"
#include "net/http/request_reader.h"
#include "net/http/response_head.h"
#include "net/socket.h"
#include "net/uploads.h"

namespace conclave::net {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;
using std::chrono::steady_clock;
using Progress = IncomingRequest::Progress;

// For a connection that is only being seen off.
constexpr std::chrono::seconds kShortTimeout{5};
// Proxies give up on a silent response after 15 to 60 seconds.
constexpr std::chrono::milliseconds kLongestSilence{10000};
constexpr size_t kReadBytes = 64 << 10;
// The connection's own state, and that of its response.
constexpr size_t kBytesOfARequest = 4 << 10;

int StatusOfRefusal(const absl::Status& no_room) {
  return absl::IsResourceExhausted(no_room) ? 429 : 413;
}

// What the connections of one port share.
struct Site {
  asio::io_context& context;
  std::unique_ptr<HttpHandler> handler;
  ListenerOptions options;
  TransportFactory make_transport;
  std::optional<PagePolicy> pages;  // set once the port is known
  int owed_responses = 0;
  MemoryBudget memory = handler->memory();
  std::shared_ptr<Uploads> uploads = std::make_shared<Uploads>(memory);
};

// It lives for as long as it waits for something, or its handler holds it.
class Connection final : public HttpResponder, public std::enable_shared_from_this<Connection> {
 public:
  Connection(Site& site, int socket, bool surplus)
      : site_(site),
        surplus_(surplus),
        socket_(site.context, socket),
        transport_(site.make_transport(socket)),
        deadline_(site.context),
        silence_(site.context),
        reader_(RequestReader::Create(site.uploads->largest_request())) {}

  void ReadRequest() {
    response_ = {};
    SetDeadline(patience());
    Parse();
    Receive();
  }

  void Respond(int status, std::string_view content_type, std::string body) override {
    SendHead(status, content_type, body.size());
    response_.ending.outcome = status;
    Complete(response_.head_only ? "" : std::move(body));
  }

  void BeginStream(std::string_view content_type) override {
    // An HTTP/1.0 client learns of the end only by the connection closing.
    response_.keep_alive &= response_.chunked;
    SendHead(200, content_type, /*body_bytes=*/std::nullopt);
  }

  void Stream(std::string data) override {
    if (data.empty()) return;
    if (response_.backlog.FellBehind(output_.unwritten_bytes(), response_.memory)) {
      After(Outcome::kMoved, &Connection::Reset);
    }
    if (!response_.chunked) return Send(std::move(data));
    Send(fmt::format("{:x}\r\n", data.size()));
    Send(std::move(data));
    Send("\r\n");
  }

  void EndStream(int outcome) override {
    response_.ending.outcome = outcome;
    Complete(response_.chunked ? "0\r\n\r\n" : "");
  }

  void OnSilence(std::function<void()> task) override {
    if (phase_ == Phase::kClosed || response_.complete) return;
    response_.on_silence = std::move(task);
    silence_.expires_after(longest_silence());
    AwaitSilence();
  }

  void BreakSilenceWithin(std::chrono::milliseconds delay) override {
    if (!response_.on_silence || response_.ending.status != 0) return;
    silence_.expires_at(std::min(silence_.expiry(), steady_clock::now() + delay));
    AwaitSilence();
  }

  void OnAbandoned(std::function<void()> task) override {
    if (phase_ == Phase::kClosed) return task();
    if (!response_.complete) response_.on_abandoned = std::move(task);
  }

 private:
  enum class Phase { kReading, kResponding, kLingering, kClosed };

  struct Response {
    bool keep_alive = false;
    bool chunked = false;
    bool head_only = false;
    bool complete = false;
    bool interrupts_upload = false;
    CorsGrant cors;
    HttpEnding ending;
    MemoryCharge memory;
    size_t request_bytes = 0;  // of `memory`, those that are in no buffer
    BacklogWatch backlog;
    std::function<void()> on_abandoned;
    std::function<void()> on_silence;
  };

  std::chrono::seconds patience() const {
    return surplus_ ? kShortTimeout : site_.options.client_timeout;
  }

  std::chrono::milliseconds longest_silence() const {
    return std::min(kLongestSilence, std::chrono::milliseconds(patience()) / 2);
  }

  // Calls `next` when the socket is ready, or if no wait is needed, when others have had a turn.
  void After(Outcome outcome, void (Connection::*next)()) {
    auto resume = [self = shared_from_this(), next](error_code /*error*/ = {}) {
      if (self->phase_ != Phase::kClosed) ((*self).*next)();
    };
    if (outcome == Outcome::kMoved) return asio::post(site_.context, std::move(resume));
    socket_.async_wait(WaitAfter(outcome), std::move(resume));
  }

  void SetDeadline(std::chrono::seconds timeout) {
    deadline_.expires_after(timeout);
    deadline_.async_wait([self = shared_from_this()](error_code error) {
      // The deadline may have been moved when this call was already queued.
      if (!error && self->deadline_.expiry() <= steady_clock::now()) self->OnDeadline();
    });
  }

  void ClearDeadline() { deadline_.expires_at(steady_clock::time_point::max()); }

  // Moving the timer for each token would cost more than waking once in a while.
  void WatchForSilence() {
    if (response_.ending.status == 0 || steady_clock::now() - last_sent_ >= longest_silence()) {
      last_sent_ = steady_clock::now();
      if (!sending_) response_.on_silence();
    }
    silence_.expires_at(last_sent_ + longest_silence());
    AwaitSilence();
  }

  void AwaitSilence() {
    silence_.async_wait([self = shared_from_this()](error_code error) {
      // The timer may have been moved when this call was already queued.
      if (error || self->silence_.expiry() > steady_clock::now()) return;
      if (self->response_.on_silence) self->WatchForSilence();
    });
  }

  void StopWatchingForSilence() {
    if (std::exchange(response_.on_silence, nullptr)) silence_.cancel();
  }

  void OnDeadline() {
    if (phase_ == Phase::kResponding) return Reset();
    if (phase_ != Phase::kReading || reader_->current().progress == Progress::kNothing) {
      return Close();
    }
    Refuse(408, fmt::format("the request did not arrive within {} s", patience().count()));
  }

  // Reading goes on during a response: a client that left would otherwise be noticed only by a
  // failed write, and the end of its stream lies behind any requests that it sent ahead. Those
  // have not been screened, so all but one read of them wait in the kernel.
  void Receive() {
    if (receiving_ || phase_ == Phase::kClosed) return;
    const size_t ahead = phase_ == Phase::kResponding ? reader_->unparsed_bytes() : 0;
    if (ahead >= kReadBytes) return;
    std::array<char, kReadBytes> room;
    const Transfer read = transport_->Read({room.data(), room.size() - ahead});
    if (read.outcome == Outcome::kEnded) {
      if (phase_ != Phase::kResponding || !response_.complete) Close();
      return;
    }
    receiving_ = true;
    After(read.outcome, &Connection::ReceiveAgain);
    if (read.bytes == 0 || phase_ == Phase::kLingering) return;
    reader_->Append({room.data(), read.bytes});
    phase_ == Phase::kReading ? Parse() : Recount();
  }

  void ReceiveAgain() {
    receiving_ = false;
    Receive();
  }

  void Parse() {
    IncomingRequest& incoming = reader_->current();
    const bool had_header = incoming.progress >= Progress::kHeader;
    if (const auto fault = reader_->Parse()) return Refuse(fault->status, fault->reason);
    if (incoming.progress < Progress::kHeader) return CountUpload();
    // A full server still answers its probes and scrapes.
    if (surplus_ && incoming.request.method != "GET") {
      return Refuse(429, "the server has too many connections");
    }
    if (const auto refusal = had_header ? std::nullopt : Screen(incoming)) {
      return Refuse(refusal->status, refusal->reason);
    }
    if (!site_.handler->ReadsBody(incoming.request)) std::string().swap(incoming.request.body);
    if (incoming.progress == Progress::kWhole) return Dispatch();
    CountUpload();
    if (had_header || phase_ != Phase::kReading) return;
    SetDeadline(patience());
    if (incoming.expects_continue) Send("HTTP/1.1 100 Continue\r\n\r\n");
  }

  // This may refuse the request, or that of another connection.
  void CountUpload() {
    if (reader_->current().progress == Progress::kNothing) return;
    const auto refuse = [this](const absl::Status& no_room) {
      Refuse(StatusOfRefusal(no_room), Message(no_room));
    };
    if (!upload_) upload_.emplace(site_.uploads, refuse);
    const absl::Status room = upload_->GrowTo(reader_->held_bytes());
    room.ok() ? site_.uploads->MakeRoom() : refuse(room);
  }

  std::optional<HttpRefusal> Screen(const IncomingRequest& incoming) const {
    const bool unguarded = site_.handler->IsUnguarded(incoming.request);
    if (auto refusal = site_.pages->Screen(incoming, unguarded)) return refusal;
    return IsPreflight(incoming) ? std::nullopt : site_.handler->Screen(incoming.request);
  }

  void Recount() {
    if (phase_ != Phase::kResponding) return;
    response_.memory.Set(response_.request_bytes + reader_->held_bytes() + output_.held_bytes());
  }

  IncomingRequest BeginResponse() {
    IncomingRequest incoming = std::move(reader_->current());
    reader_->Next();
    upload_.reset();
    phase_ = Phase::kResponding;
    ++site_.owed_responses;
    // A 100 Continue may be waiting for a client that does not read.
    sending_ ? SetDeadline(patience()) : ClearDeadline();
    response_.keep_alive =
        incoming.progress == Progress::kWhole && incoming.keep_alive && !surplus_;
    response_.chunked = incoming.takes_chunks;
    response_.head_only = incoming.request.method == "HEAD";
    response_.cors = site_.pages->Grant(incoming);
    response_.ending = {.route = site_.handler->RouteOf(incoming.request),
                        .method = incoming.request.method,
                        .outcome = HttpEnding::kClientLeft};
    return incoming;
  }

  void Refuse(int status, std::string_view reason) {
    // A header that announces too large a body is refused before it counts as read.
    const bool body_follows = BeginResponse().progress == Progress::kHeader || status == 413;
    response_.interrupts_upload = body_follows && status != 408;
    site_.handler->Refuse(response_.ending.route, status, reason, *this);
  }

  void Dispatch() {
    IncomingRequest incoming = BeginResponse();
    if (IsPreflight(incoming)) return Respond(200, "text/plain", "");
    if (site_.handler->ReadsBody(incoming.request)) {
      if (const absl::Status room = Charge(incoming.request); !room.ok()) {
        return site_.handler->Refuse(response_.ending.route, StatusOfRefusal(room), Message(room),
                                     *this);
      }
    }
    site_.handler->Handle(std::move(incoming.request), shared_from_this());
  }

  // Other requests are answered at once, and must be even when the budget is full.
  absl::Status Charge(HttpRequest& request) {
    response_.memory = MemoryCharge(site_.memory);
    response_.request_bytes = kBytesOfARequest + response_.cors.held_bytes();
    const size_t body_bytes = request.body.capacity() + request.request_id.size();
    RETURN_IF_ERROR(response_.memory.Take(response_.request_bytes + body_bytes));
    request.memory = response_.memory.Split(body_bytes);
    Recount();
    return absl::OkStatus();
  }

  void SendHead(int status, std::string_view content_type, std::optional<size_t> body_bytes) {
    response_.ending.status = status;
    Send(Serialize({.status = status,
                    .content_type = content_type,
                    .body_bytes = body_bytes,
                    .chunks_streams = response_.chunked,
                    .keep_alive = response_.keep_alive,
                    .cors = response_.cors}));
  }

  void Complete(std::string last_bytes) {
    response_.complete = true;
    response_.on_abandoned = nullptr;
    StopWatchingForSilence();
    Send(std::move(last_bytes));
  }

  // All that one task of the loop sends goes out in one write, which is most of a token's cost.
  void Send(std::string bytes) {
    if (phase_ == Phase::kClosed) return;
    output_.Append(std::move(bytes));
    Recount();
    if (!std::exchange(sending_, true)) After(Outcome::kMoved, &Connection::Flush);
  }

  void Flush() {
    const bool responding = phase_ == Phase::kResponding;
    for (size_t written = 0; output_.unwritten_bytes() > 0;) {
      // A client that reads fast would keep the loop for the whole of a large reply.
      if (written >= kMostBytesOnTheLoop) return After(Outcome::kMoved, &Connection::Flush);
      const Transfer sent = transport_->Write(output_.front());
      if (sent.outcome == Outcome::kEnded) return Close();
      output_.Consume(sent.bytes);
      written += sent.bytes;
      if (sent.outcome == Outcome::kMoved) continue;
      Recount();
      if (responding) SetDeadline(patience());
      return After(sent.outcome, &Connection::Flush);
    }
    sending_ = false;
    last_sent_ = steady_clock::now();
    Recount();
    if (!responding) return;
    ClearDeadline();
    if (!response_.complete) return;
    Leave(response_.keep_alive ? Phase::kReading : Phase::kLingering);
    response_.keep_alive ? ReadRequest() : Linger();
  }

  // Gives back what the current request holds of the site's.
  void Leave(Phase next) {
    upload_.reset();
    response_.memory = {};
    if (std::exchange(phase_, next) != Phase::kResponding) return;
    --site_.owed_responses;
    HttpEnding& ending = response_.ending;
    if (ending.status == 0) ending.status = ending.outcome;
    site_.handler->OnEnded(ending);
  }

  // Closing with unread input would reset the connection, and could cost the client its response.
  // Many clients read nothing until they have sent their whole body.
  void Linger() {
    transport_->EndWriting();
    SetDeadline(response_.interrupts_upload ? patience() : kShortTimeout);
    Receive();
  }

  // Drops what the kernel holds for the client too, and cannot be taken for the end of a response.
  void Reset() {
    constexpr linger kAtOnce{.l_onoff = 1, .l_linger = 0};
    setsockopt(socket_.native_handle(), SOL_SOCKET, SO_LINGER, &kAtOnce, sizeof(kAtOnce));
    response_.ending.outcome = HttpEnding::kNotReading;
    Close();
  }

  void Close() {
    Leave(Phase::kClosed);
    StopWatchingForSilence();
    ClearDeadline();
    output_ = {};
    // Work that waits for a thread may hold the connection for a while yet.
    reader_.reset();
    transport_.reset();
    error_code ignored;
    socket_.close(ignored);
    if (const auto task = std::exchange(response_.on_abandoned, nullptr)) task();
  }

  Site& site_;
  const bool surplus_;
  Socket socket_;
  std::unique_ptr<Transport> transport_;  // null once closed
  asio::steady_timer deadline_;
  asio::steady_timer silence_;
  steady_clock::time_point last_sent_;
  Phase phase_ = Phase::kReading;

  std::unique_ptr<RequestReader> reader_;  // null once closed
  std::optional<Upload> upload_;  // of the current request, if one read did not bring all of it
  bool receiving_ = false;        // a call of ReceiveAgain is due

  Response response_;
  OutputQueue output_;
  bool sending_ = false;  // a call of Flush is due
};

class Listener final : public HttpServer {
 public:
  explicit Listener(Site site) : site_(std::move(site)) {}

  absl::Status Start(Endpoint& endpoint, EventLoop& loop) {
    const auto serve = [this](int socket, bool surplus) {
      std::make_shared<Connection>(site_, socket, surplus)->ReadRequest();
    };
    ASSIGN_OR_RETURN(acceptor_,
                     Acceptor::Listen(endpoint, Callers::kClients, loop.context(), serve));
    site_.pages.emplace(site_.options, endpoint);
    return absl::OkStatus();
  }

  bool busy() const override { return site_.owed_responses > 0; }

 private:
  Site site_;
  std::unique_ptr<Acceptor> acceptor_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> ListenForHttp(Endpoint& endpoint,
                                                          const ListenerOptions& options,
                                                          std::unique_ptr<HttpHandler> handler,
                                                          EventLoop& loop) {
  ASSIGN_OR_RETURN(TransportFactory make_transport,
                   MakeTransportFactory(options.tls, PortKind::kHttp));
  auto listener = std::make_unique<Listener>(
      Site{loop.context(), std::move(handler), options, std::move(make_transport)});
  RETURN_IF_ERROR(listener->Start(endpoint, loop));
  return listener;
}

}  // namespace conclave::net
