#include "frontend/rpc/message_reading.h"

#include <cstddef>
#include <cstdint>

#include <google/protobuf/descriptor.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include "base/memory_budget.h"
#include "base/status.h"
#include "net/client_limits.h"

namespace conclave::frontend {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using Wire = google::protobuf::internal::WireFormatLite;

// A number may be one byte as it is sent, and is four in a list that doubles as it grows.
constexpr size_t kBytesOfANumber = 8;
// Or of a map's entry.
constexpr size_t kBytesOfAString = 80;

bool FitsField(Wire::WireType type, const FieldDescriptor& field) {
  return type == Wire::WireTypeForFieldType(static_cast<Wire::FieldType>(field.type())) ||
         (type == Wire::WIRETYPE_LENGTH_DELIMITED && field.is_packable());
}

// No request's type holds itself, so this recurses only a few levels.
struct Scan {
  google::protobuf::io::CodedInputStream& input;
  size_t items = 0;
  size_t bytes = 0;

  // These return false if the bytes are malformed, or have too many items.
  bool Fields(const Descriptor& type) {
    int open_groups = 0;
    while (const uint32_t tag = input.ReadTag()) {
      const Wire::WireType wire_type = Wire::GetTagWireType(tag);
      const FieldDescriptor* field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
      // What is not known is kept too, field by field.
      if (field == nullptr || open_groups > 0 || !FitsField(wire_type, *field)) {
        field = nullptr;
        ++items;
        bytes += kBytesOfAString;
      }
      if (wire_type == Wire::WIRETYPE_START_GROUP || wire_type == Wire::WIRETYPE_END_GROUP) {
        open_groups += wire_type == Wire::WIRETYPE_START_GROUP ? 1 : -1;
      } else if (!Value(tag, field)) {
        return false;
      }
      if (items > net::kMaxRequestItems || open_groups < 0) return false;
    }
    return input.ConsumedEntireMessage();
  }

  bool Value(uint32_t tag, const FieldDescriptor* field) {
    if (Wire::GetTagWireType(tag) != Wire::WIRETYPE_LENGTH_DELIMITED) {
      bytes += kBytesOfANumber;
      return Wire::SkipField(&input, tag);
    }
    int length = 0;
    if (!input.ReadVarintSizeAsInt(&length)) return false;
    const bool packed = field != nullptr && field->is_packable();
    if (field != nullptr && field->is_repeated() && !field->is_map() && !packed) ++items;
    if (field == nullptr || field->message_type() == nullptr) {
      bytes += packed ? length * kBytesOfANumber : length + kBytesOfAString;
      return input.Skip(length);
    }
    bytes += field->is_map() ? kBytesOfAString : net::kBytesOfAnItem;
    const auto outer = input.PushLimit(length);
    return Fields(*field->message_type()) && input.CheckEntireMessageConsumedAndPopLimit(outer);
  }
};

// With the code that gRPC itself gives.
absl::Status Malformed(const google::protobuf::Message& message) {
  return Internal("the message is not a well-formed {}", message.GetTypeName());
}

absl::StatusOr<size_t> BytesOnceParsed(grpc::ByteBuffer& bytes,
                                       const google::protobuf::Message& message) {
  grpc::ProtoBufferReader reader(&bytes);
  google::protobuf::io::CodedInputStream input(&reader);
  Scan scan{input};
  if (scan.Fields(*message.GetDescriptor())) return scan.bytes;
  if (scan.items <= net::kMaxRequestItems) return Malformed(message);
  return InvalidArgument("the lists of a request may have {} items in all, besides token ids",
                         net::kMaxRequestItems);
}

}  // namespace

absl::Status ReadMessage(grpc::ByteBuffer& bytes, google::protobuf::Message& message) {
  ASSIGN_OR_RETURN(const size_t needed, BytesOnceParsed(bytes, message));
  MemoryCharge memory = MemoryCharge::ForThisThread();
  RETURN_IF_ERROR(memory.Take(needed));
  grpc::ProtoBufferReader reader(&bytes);
  return message.ParseFromZeroCopyStream(&reader) ? absl::OkStatus() : Malformed(message);
}

}  // namespace conclave::frontend
