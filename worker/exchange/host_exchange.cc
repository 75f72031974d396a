// A layer takes one message each way between two ranks, with no round to exchange counts:
//
//   dispatch  the number of rows, then each row that the peer needs: its experts, then its values.
//             The step's agreement bounds its size, and a rank with no tokens sends none.
//   combine   one output for each assignment in that message, in the same order. Both sides know
//             how many there are.
//
// A rank treats itself as one more peer, whose messages are not sent.

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "base/status.h"
#include "worker/exchange/row_exchange.h"

namespace conclave::worker {
namespace {

// It never shrinks, and the system commits only what is written. So it is asked for the most that a
// step of this size may need, whatever the routing.
template <typename Value>
class GrowingBuffer {
 public:
  // Earlier contents may be lost.
  std::span<Value> Room(size_t count) {
    if (count > capacity_) {
      values_ = std::make_unique_for_overwrite<Value[]>(count);
      capacity_ = count;
    }
    return {data(), count};
  }
  Value* data() const { return values_.get(); }

 private:
  std::unique_ptr<Value[]> values_;
  size_t capacity_ = 0;
};

class HostExchange final : public RowExchange {
 public:
  HostExchange(Communicator& communicator, Placement placement, int max_rows)
      : communicator_(communicator),
        placement_(std::move(placement)),
        rows_in_a_slice_(RowsInASlice(communicator.size(), max_rows)),
        peers_(communicator.size()),
        transfers_(communicator.size()) {}

  void BeginStep(std::span<const StepHeader> headers) override { headers_ = headers; }
  bool waits_for_device() const override { return true; }

  absl::Status BeginDispatch(int layer, const RoutedRows& own) override {
    layer_ = layer;
    own_ = own;
    slots_done_ = 0;
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      Peer& peer = peers_[rank];
      const size_t expected = rank == self() ? 0 : MessageWords(headers_[rank].token_count);
      transfers_[rank] = {std::as_bytes(PackRowsFor(rank)),
                          std::as_writable_bytes(peer.incoming.Room(expected))};
    }
    return communicator_.BeginAllToAll(transfers_);
  }

  absl::StatusOr<RoutedRows> FinishDispatch() override {
    RETURN_IF_ERROR(communicator_.FinishAllToAll());
    size_t total = 0;
    size_t most = 0;
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      const int64_t limit = headers_[rank].token_count;
      const int count = limit == 0 ? 0 : *MessageFrom(rank);
      if (count < 0 || count > limit) {
        return Internal("group rank {} sent {} rows in a step of {}", rank, count, limit);
      }
      peers_[rank].row_count = count;
      total += count;
      most += limit;
    }
    most_rows_ = static_cast<int>(most);
    const kernels::Rows rows{rows_.Room(most * width()).data(), static_cast<int>(total), width()};
    const std::span<int32_t> experts =
        experts_.Room(most * own_.per_row).first(total * own_.per_row);
    int next = 0;
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      for (int index = 0; index < peers_[rank].row_count; ++index, ++next) {
        const int32_t* record = &MessageFrom(rank)[1 + index * RecordWords()];
        std::copy_n(record, own_.per_row, &experts[static_cast<size_t>(next) * own_.per_row]);
        std::memcpy(rows.row(next), record + own_.per_row, width() * sizeof(float));
      }
    }
    if (!std::ranges::all_of(experts,
                             [&](int32_t id) { return id == kernels::kElsewhere || Holds(id); })) {
      return Internal("a peer sent rows for an expert that layer {} does not have here", layer_);
    }
    return RoutedRows{rows, experts.data(), own_.per_row};
  }

  absl::StatusOr<GroupedRows> Receive(const MoeCall& call) override {
    if (slots_done_ == 0) {
      ASSIGN_OR_RETURN(const RoutedRows rows, FinishDispatch());
      const size_t most = AssignmentsIn(most_rows_);
      arrived_ = Group(call, rows, source_rows_.Room(most).data(), slots_.Room(most).data());
    }
    const int left = slot_count() - slots_done_;
    GroupedRows slice = arrived_;
    slice.max_slots = std::min<int64_t>(left, rows_in_a_slice_ * own_.per_row);
    slice.is_last = slice.max_slots == left;
    slice.groups.source_rows += slots_done_;
    slice.groups.offsets = slice_offsets_.Room(call.experts + 1).data();
    for (int expert = 0; expert <= call.experts; ++expert) {
      slice.groups.offsets[expert] =
          std::clamp(call.offsets[expert] - slots_done_, 0, static_cast<int>(slice.max_slots));
    }
    return slice;
  }

  absl::Status Combine(const MoeCall& call, kernels::Rows outputs, float scale,
                       kernels::Rows sums) override {
    if (outputs.count == slot_count()) return RowExchange::Combine(call, outputs, scale, sums);
    const kernels::Rows all{all_outputs_.Room(static_cast<size_t>(slot_count()) * width()).data(),
                            slot_count(), width()};
    std::copy(outputs.row(0), outputs.row(outputs.count), all.row(slots_done_));
    slots_done_ += outputs.count;
    if (slots_done_ < all.count) return absl::OkStatus();
    return RowExchange::Combine(call, all, scale, sums);
  }

  absl::Status BeginCombine(const ExpertOutputs& computed) override {
    LayOutReturns();
    const int32_t* slots = computed.slots;
    for (int rank = 0; rank < std::ssize(peers_); ++rank) {
      Peer& peer = peers_[rank];
      const std::span<const int32_t> peer_slots(slots, AssignmentsIn(peer.row_count));
      slots += peer_slots.size();
      const size_t count = peer_slots.size() - std::ranges::count(peer_slots, kernels::kElsewhere);
      const std::span<float> returning = ReturnsFrom(peer);
      const size_t most = AssignmentsIn(static_cast<int>(headers_[rank].token_count));
      const std::span<float> outputs =
          rank == self() ? returning : peer.outputs.Room(most * width()).first(count * width());
      float* next = outputs.data();
      for (const int32_t slot : peer_slots) {
        if (slot != kernels::kElsewhere) next = std::copy_n(computed.rows.row(slot), width(), next);
      }
      transfers_[rank] = {std::as_bytes(outputs), std::as_writable_bytes(returning)};
    }
    return communicator_.BeginAllToAll(transfers_);
  }

  absl::StatusOr<ExpertOutputs> FinishCombine() override {
    RETURN_IF_ERROR(communicator_.FinishAllToAll());
    const kernels::Rows rows{returned_.data(), static_cast<int>(AssignmentsIn(own_.rows.count)),
                             width()};
    return ExpertOutputs{rows, returned_slots_.data()};
  }

 private:
  // Dispatch messages are 32-bit words, which hold experts and the bits of floats alike.
  struct Peer {
    GrowingBuffer<int32_t> outgoing;
    GrowingBuffer<int32_t> incoming;
    GrowingBuffer<float> outputs;
    int row_count = 0;     // that it sent in this layer
    int return_count = 0;  // of this rank's assignments that it computes
    int first_return = 0;  // the row of `returned_` where their outputs go
  };

  int self() const { return communicator_.rank(); }
  int width() const { return own_.rows.width; }
  int slot_count() const { return arrived_.groups.offsets[arrived_.groups.experts]; }
  size_t AssignmentsIn(int rows) const { return static_cast<size_t>(rows) * own_.per_row; }
  size_t RecordWords() const { return own_.per_row + width(); }
  size_t MessageWords(int64_t rows) const { return rows == 0 ? 0 : 1 + rows * RecordWords(); }

  bool Holds(int32_t expert) const {
    const std::vector<int32_t>& owners = placement_[layer_];
    return expert >= 0 && expert < std::ssize(owners) && owners[expert] == self();
  }

  const int32_t* MessageFrom(int rank) const {
    return (rank == self() ? peers_[rank].outgoing : peers_[rank].incoming).data();
  }

  std::span<float> ReturnsFrom(const Peer& peer) {
    return {returned_.data() + static_cast<size_t>(peer.first_return) * width(),
            static_cast<size_t>(peer.return_count) * width()};
  }

  std::span<const int32_t> PackRowsFor(int rank) {
    const std::span<int32_t> message = peers_[rank].outgoing.Room(MessageWords(own_.rows.count));
    if (message.empty()) return message;
    int count = 0;
    for (int row = 0; row < own_.rows.count; ++row) {
      int32_t* record = &message[1 + count * RecordWords()];
      bool needed = false;
      for (int choice = 0; choice < own_.per_row; ++choice) {
        const int32_t expert = own_.experts[AssignmentsIn(row) + choice];
        const bool there = placement_[layer_][expert] == rank;
        record[choice] = there ? expert : kernels::kElsewhere;
        needed |= there;
      }
      if (!needed) continue;
      std::memcpy(record + own_.per_row, own_.rows.row(row), width() * sizeof(float));
      ++count;
    }
    message.front() = count;
    return message.first(1 + count * RecordWords());
  }

  // Gives each of this rank's assignments a row of `returned_`: by owner, then in their own order.
  void LayOutReturns() {
    const std::span<const int32_t> experts(own_.experts, AssignmentsIn(own_.rows.count));
    const auto owner = [&](int32_t expert) -> Peer& { return peers_[placement_[layer_][expert]]; };
    const std::span<int32_t> slots = returned_slots_.Room(experts.size());
    returned_.Room(experts.size() * width());

    for (Peer& peer : peers_) peer.return_count = 0;
    for (size_t index = 0; index < experts.size(); ++index) {
      slots[index] = owner(experts[index]).return_count++;
    }
    int next = 0;
    for (Peer& peer : peers_) peer.first_return = std::exchange(next, next + peer.return_count);
    for (size_t index = 0; index < experts.size(); ++index) {
      slots[index] += owner(experts[index]).first_return;
    }
  }

  Communicator& communicator_;
  const Placement placement_;
  const int64_t rows_in_a_slice_;
  std::vector<Peer> peers_;
  std::vector<Transfer> transfers_;

  std::span<const StepHeader> headers_;
  int layer_ = 0;
  RoutedRows own_;
  int most_rows_ = 0;  // that could have arrived
  GroupedRows arrived_;
  int slots_done_ = 0;  // in earlier slices

  GrowingBuffer<float> rows_;
  GrowingBuffer<int32_t> experts_;
  GrowingBuffer<int32_t> source_rows_;
  GrowingBuffer<int32_t> slots_;
  GrowingBuffer<int32_t> slice_offsets_;
  GrowingBuffer<float> all_outputs_;  // of a layer that takes several slices
  GrowingBuffer<float> returned_;
  GrowingBuffer<int32_t> returned_slots_;
};

}  // namespace

std::unique_ptr<RowExchange> MakeHostExchange(Communicator& communicator, Placement placement,
                                              int max_rows) {
  return std::make_unique<HostExchange>(communicator, std::move(placement), max_rows);
}

}  // namespace conclave::worker
