#include "net/rpc/header_fields.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>

#include <nghttp2/nghttp2.h>

#include "base/status.h"

namespace conclave::net::http2 {
namespace {

constexpr size_t kFieldOverhead = 32;
// nghttp2 fails on a longer one.
constexpr size_t kLongestString = 64 << 10;

void AppendString(std::string_view text, std::string& out) {
  constexpr size_t kFullPrefix = 127;
  out += static_cast<char>(std::min(text.size(), kFullPrefix));
  if (text.size() >= kFullPrefix) {
    size_t rest = text.size() - kFullPrefix;
    for (; rest >= 128; rest >>= 7) out += static_cast<char>(rest | 128);
    out += static_cast<char>(rest);
  }
  out += text;
}

// Takes an integer off `bytes`. What it gives for a faulty one means nothing.
size_t TakeInteger(std::string_view& bytes, int prefix_bits) {
  const auto take = [&]() -> size_t {
    if (bytes.empty()) return 0;
    return static_cast<uint8_t>(std::exchange(bytes, bytes.substr(1)).front());
  };
  const size_t full_prefix = (size_t{1} << prefix_bits) - 1;
  size_t value = take() & full_prefix;
  bool more = value == full_prefix;
  for (int shift = 0; more && shift < 32; shift += 7) {
    const size_t digit = take();
    value += (digit & 127) << shift;
    more = digit >= 128;
  }
  return value;
}

// Takes what precedes a field's strings off `bytes`, and returns how many it has.
int TakeFieldStart(std::string_view& bytes) {
  const auto first = static_cast<uint8_t>(bytes.front());
  const int prefix_bits = std::max(4, static_cast<int>(std::bit_width(first)) - 1);
  const size_t index = TakeInteger(bytes, prefix_bits);
  if (prefix_bits == 7 || prefix_bits == 5) return 0;  // a field of the table, or the table's size
  return index == 0 ? 2 : 1;
}

// The stand-in is also too long for HPACK's table, so later blocks keep their meaning.
std::string WithoutLongStrings(std::string_view block) {
  std::string result;
  std::string_view rest = block;
  while (!rest.empty()) {
    for (int strings = TakeFieldStart(rest); strings > 0; --strings) {
      const size_t before = block.size() - rest.size();
      const size_t length = TakeInteger(rest, 7);
      if (length > rest.size()) return result.append(block);  // for nghttp2 to refuse
      rest.remove_prefix(length);
      if (length <= kLongestString) continue;
      result += std::exchange(block, rest).substr(0, before);
      AppendString(std::string(kLongestString, '-'), result);
    }
  }
  return result.append(block);
}

nghttp2_hd_inflater* NewInflater() {
  nghttp2_hd_inflater* inflater = nullptr;
  CONCLAVE_CHECK(nghttp2_hd_inflate_new(&inflater) == 0);
  return inflater;
}

}  // namespace

std::string_view ValueOf(const Fields& fields, std::string_view name) {
  const auto found = std::ranges::find(fields, name, &Field::name);
  return found == fields.end() ? std::string_view() : found->value;
}

size_t SizeOf(const Fields& fields) {
  size_t size = 0;
  for (const Field& field : fields) size += field.name.size() + field.value.size() + kFieldOverhead;
  return size;
}

std::string Encode(const Fields& fields) {
  std::string block;
  for (const Field& field : fields) {
    block += '\0';
    AppendString(field.name, block);
    AppendString(field.value, block);
  }
  return block;
}

FieldDecoder::FieldDecoder() : inflater_(NewInflater(), nghttp2_hd_inflate_del) {}

absl::StatusOr<Fields> FieldDecoder::Decode(std::string_view block, size_t max_size) {
  std::string shortened;
  if (block.size() > kLongestString) block = shortened = WithoutLongStrings(block);
  Fields fields;
  size_t size = 0;
  for (int flags = 0; (flags & NGHTTP2_HD_INFLATE_FINAL) == 0;) {
    nghttp2_nv field{};
    const ssize_t used =
        nghttp2_hd_inflate_hd2(inflater_.get(), &field, &flags,
                               reinterpret_cast<const uint8_t*>(block.data()), block.size(), 1);
    if (used < 0) return InvalidArgument("the metadata is not valid HPACK");
    block.remove_prefix(used);
    if ((flags & NGHTTP2_HD_INFLATE_EMIT) == 0) continue;
    size += field.namelen + field.valuelen + kFieldOverhead;
    if (size > max_size) return ResourceExhausted("the metadata is too large");
    fields.push_back(
        {{field.name, field.name + field.namelen}, {field.value, field.value + field.valuelen}});
  }
  nghttp2_hd_inflate_end_headers(inflater_.get());
  return fields;
}

}  // namespace conclave::net::http2
