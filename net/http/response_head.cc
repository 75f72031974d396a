#include "net/http/response_head.h"

#include <boost/beast/core/buffers_to_string.hpp>
#include <boost/beast/http/fields.hpp>

namespace conclave::net {

std::string Serialize(const ResponseHead& head) {
  using boost::beast::http::field;
  boost::beast::http::fields fields;
  fields.set(field::content_type, {head.content_type.data(), head.content_type.size()});
  fields.set(field::connection, head.keep_alive ? "keep-alive" : "close");
  if (head.status == 429 || head.status == 503) fields.set(field::retry_after, "1");
  if (!head.cors.origin.empty()) {
    fields.set(field::access_control_allow_origin, head.cors.origin);
    fields.set(field::vary, "Origin");
  }
  if (head.cors.preflight_headers) {
    fields.set(field::access_control_allow_methods, "GET, POST");
    fields.set(field::access_control_allow_headers, *head.cors.preflight_headers);
    fields.set(field::access_control_max_age, "600");
  }
  if (head.body_bytes) {
    fields.set(field::content_length, std::to_string(*head.body_bytes));
  } else {
    fields.set(field::cache_control, "no-cache");
    // Or nginx would hold the tokens back.
    fields.set("X-Accel-Buffering", "no");
    if (head.chunks_streams) fields.set(field::transfer_encoding, "chunked");
  }
  constexpr unsigned kHttp11 = 11;
  const boost::beast::http::fields::writer writer(fields, kHttp11,
                                                  static_cast<unsigned>(head.status));
  return boost::beast::buffers_to_string(writer.get());
}

}  // namespace conclave::net
