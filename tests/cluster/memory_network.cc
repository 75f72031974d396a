#include "tests/cluster/memory_network.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <utility>
#include <vector>

#include "base/status.h"

namespace conclave {

struct Mailbox {
  struct Sender {
    std::deque<std::vector<std::byte>> messages;
    bool gone = false;
  };

  explicit Mailbox(int size) : senders(size) {}

  template <typename Change>
  void Update(Change change) {
    const std::lock_guard lock(mutex);
    change();
    changed.notify_all();
  }

  std::mutex mutex;  // guards every field
  std::condition_variable changed;
  std::vector<Sender> senders;
  bool woken = false;
  bool cancelled = false;
};

namespace {

bool HasNews(const Mailbox::Sender& sender) { return sender.gone || !sender.messages.empty(); }

class MemoryCommunicator final : public worker::Communicator {
 public:
  MemoryCommunicator(MemoryNetwork& network, std::string name, worker::CommunicatorOptions options)
      : network_(network),
        name_(std::move(name)),
        options_(std::move(options)),
        own_(network.Find(name_)),
        headers_(options_.size) {}

  ~MemoryCommunicator() override {
    for (const auto& peer : peers_) peer->Update([&] { peer->senders[rank()].gone = true; });
  }

  int rank() const override { return options_.rank; }
  int size() const override { return options_.size; }
  std::string rendezvous() const override { return name_; }

  absl::Status Connect(std::span<const std::string> rendezvous) override {
    for (const std::string& name : rendezvous) peers_.push_back(network_.Find(name));
    return absl::OkStatus();
  }

  absl::StatusOr<bool> Sleep() override {
    std::unique_lock lock(own_->mutex);
    own_->changed.wait(lock, [&] {
      return own_->cancelled || own_->woken || std::ranges::any_of(own_->senders, HasNews);
    });
    if (own_->cancelled) return Cancelled("the epoch ended");
    return !std::exchange(own_->woken, false);
  }

  absl::StatusOr<std::span<const worker::StepHeader>> ExchangeHeaders(
      const worker::StepHeader& own) override {
    headers_[rank()] = own;
    std::vector<worker::Transfer> transfers;
    for (worker::StepHeader& theirs : headers_) {
      transfers.push_back(
          {std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(&theirs, 1))});
    }
    RETURN_IF_ERROR(BeginAllToAll(transfers));
    RETURN_IF_ERROR(FinishAllToAll());
    return headers_;
  }

  absl::Status BeginAllToAll(std::span<const worker::Transfer> transfers) override {
    transfers_.assign(transfers.begin(), transfers.end());
    transfers_[rank()] = {};
    for (int peer = 0; peer < size(); ++peer) {
      const std::span<const std::byte> bytes = transfers_[peer].send;
      if (bytes.empty()) continue;
      Mailbox& box = *peers_[peer];
      box.Update([&] { box.senders[rank()].messages.emplace_back(bytes.begin(), bytes.end()); });
    }
    return absl::OkStatus();
  }

  absl::Status FinishAllToAll() override {
    for (int peer = 0; peer < size(); ++peer) {
      if (!transfers_[peer].receive.empty()) RETURN_IF_ERROR(Receive(peer));
    }
    return absl::OkStatus();
  }

  void Wake() override {
    own_->Update([&] { own_->woken = true; });
  }

  void Cancel() override {
    own_->Update([&] { own_->cancelled = true; });
  }

 private:
  absl::Status Receive(int peer) {
    std::unique_lock lock(own_->mutex);
    Mailbox::Sender& sender = own_->senders[peer];
    own_->changed.wait(lock, [&] { return own_->cancelled || HasNews(sender); });
    options_.on_wait({});
    if (own_->cancelled) return Cancelled("the epoch ended");
    if (sender.messages.empty()) return Unavailable("group rank {} is gone", peer);
    CONCLAVE_CHECK(sender.messages.front().size() <= transfers_[peer].receive.size());
    std::ranges::copy(sender.messages.front(), transfers_[peer].receive.begin());
    sender.messages.pop_front();
    return absl::OkStatus();
  }

  MemoryNetwork& network_;
  const std::string name_;
  const worker::CommunicatorOptions options_;
  const std::shared_ptr<Mailbox> own_;
  std::vector<std::shared_ptr<Mailbox>> peers_;
  std::vector<worker::StepHeader> headers_;
  std::vector<worker::Transfer> transfers_;
};

}  // namespace

std::unique_ptr<worker::Communicator> MemoryNetwork::MakeCommunicator(
    const worker::CommunicatorOptions& options) {
  std::string name;
  {
    const std::lock_guard lock(mutex_);
    name = std::to_string(mailboxes_.size());
    mailboxes_[name] = std::make_shared<Mailbox>(options.size);
  }
  return std::make_unique<MemoryCommunicator>(*this, name, options);
}

std::shared_ptr<Mailbox> MemoryNetwork::Find(const std::string& name) {
  const std::lock_guard lock(mutex_);
  return mailboxes_.at(name);
}

}  // namespace conclave
