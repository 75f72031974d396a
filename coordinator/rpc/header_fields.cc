#include "coordinator/rpc/header_fields.h"

#include <algorithm>
#include <cstdint>

#include <nghttp2/nghttp2.h>

#include "base/status.h"

namespace conclave::http2 {
namespace {

constexpr size_t kFieldOverhead = 32;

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

}  // namespace conclave::http2
