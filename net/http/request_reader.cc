#include "net/http/request_reader.h"

#include <algorithm>
#include <new>

#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/basic_parser.hpp>
#include <fmt/core.h>

#include "base/printable.h"
#include "net/client_limits.h"

namespace conclave::net {
namespace {

namespace beast = boost::beast;
namespace http = beast::http;

// Only its start is read.
constexpr size_t kLongestTraceparent = 64;
using beast::error_code;
using beast::string_view;
using Progress = IncomingRequest::Progress;

// Keeps only the fields that matter, and takes no memory for a body that is merely announced.
class Parser final : public http::basic_parser</*isRequest=*/true> {
 public:
  explicit Parser(size_t largest_body) : largest_body_(largest_body) {
    header_limit(kMaxHeaderBytes);
    body_limit(largest_body);
  }

  IncomingRequest incoming;

 private:
  void on_request_impl(http::verb /*verb*/, string_view method, string_view target, int version,
                       error_code& /*error*/) override {
    incoming.request.method = std::string(method);
    incoming.request.path = std::string(target.substr(0, target.find('?')));
    incoming.takes_chunks = version >= 11;
  }

  void on_field_impl(http::field name, string_view spelling, string_view value,
                     error_code& /*error*/) override {
    if (is_header_done()) return;  // a trailer
    if (name == http::field::expect) {
      incoming.expects_continue = beast::iequals(value, "100-continue");
    } else if (name == http::field::authorization) {
      incoming.request.authorization = std::string(value);
    } else if (name == http::field::host) {
      incoming.host = std::string(value);
    } else if (name == http::field::origin) {
      incoming.origin = std::string(value);
    } else if (name == http::field::accept_language) {
      incoming.has_languages = true;
    } else if (beast::iequals(spelling, "sec-fetch-mode")) {
      incoming.has_fetch_mode = true;
    } else if (name == http::field::access_control_request_method) {
      incoming.intended_method = std::string(value);
    } else if (name == http::field::access_control_request_headers) {
      incoming.intended_headers = std::string(value);
    } else if (beast::iequals(spelling, "x-request-id")) {
      incoming.request.request_id = std::string(value);
    } else if (beast::iequals(spelling, "x-api-key")) {
      incoming.request.api_key = std::string(value);
    } else if (beast::iequals(spelling, "traceparent")) {
      incoming.request.traceparent = std::string(value.substr(0, kLongestTraceparent));
    }
  }

  void on_header_impl(error_code& /*error*/) override {
    incoming.progress = Progress::kHeader;
    incoming.keep_alive = keep_alive();
  }

  size_t on_body_impl(string_view bytes, error_code& error) override {
    try {
      AppendToBody(bytes);
    } catch (const std::bad_alloc&) {
      error = http::error::bad_alloc;
    }
    return bytes.size();
  }

  void AppendToBody(string_view bytes) {
    std::string& body = incoming.request.body;
    if (const size_t size = body.size() + bytes.size(); size > body.capacity()) {
      // A string that grew by itself would double past the announced length.
      std::string larger;
      larger.reserve(std::min<size_t>(2 * size, content_length().value_or(largest_body_)));
      body.swap(larger.append(body));
    }
    body.append(bytes.data(), bytes.size());
  }

  size_t on_chunk_body_impl(uint64_t /*remaining*/, string_view bytes, error_code& error) override {
    return on_body_impl(bytes, error);
  }

  void on_finish_impl(error_code& /*error*/) override { incoming.progress = Progress::kWhole; }

  void on_response_impl(int /*status*/, string_view /*reason*/, int /*version*/,
                        error_code& /*error*/) override {}
  void on_body_init_impl(const boost::optional<uint64_t>& /*size*/,
                         error_code& /*error*/) override {}
  void on_chunk_header_impl(uint64_t /*size*/, string_view /*extensions*/,
                            error_code& /*error*/) override {}

  const size_t largest_body_;
};

HttpRefusal Explain(error_code error, const SizeLimit& largest_body) {
  if (error == http::error::body_limit) {
    return {413, fmt::format("the body is over {}", largest_body.Describe())};
  }
  if (error == http::error::bad_alloc) return {429, "the server is out of memory; try again later"};
  if (error == http::error::header_limit) {
    return {431, fmt::format("the header is over {}", PrintableBytes(kMaxHeaderBytes))};
  }
  return {400, fmt::format("malformed HTTP: {}", error.message())};
}

class BeastReader final : public RequestReader {
 public:
  explicit BeastReader(SizeLimit largest_body) : largest_body_(largest_body) {}

  void Append(std::string_view bytes) override {
    input_.commit(
        bytes.copy(static_cast<char*>(input_.prepare(bytes.size()).data()), bytes.size()));
  }

  size_t unparsed_bytes() const override { return input_.size(); }

  size_t held_bytes() const override {
    return input_.capacity() + header_bytes_ + parser_->incoming.request.body.capacity();
  }

  std::optional<HttpRefusal> Parse() override {
    error_code error;
    while (!error && input_.size() > 0 && !parser_->is_done()) {
      if (current().progress == Progress::kNothing) current().progress = Progress::kPartOfHeader;
      const bool in_header = !parser_->is_header_done();
      const size_t parsed = parser_->put(input_.data(), error);
      if (in_header) header_bytes_ += parsed;
      input_.consume(parsed);
      // Beast's own limit begins anew with each call.
      const size_t pending = in_header && error == http::error::need_more ? input_.size() : 0;
      if (header_bytes_ + pending > kMaxHeaderBytes) {
        current().keep_alive = false;
        error = http::error::header_limit;
      }
    }
    if (!error) return std::nullopt;
    if (error != http::error::need_more) return Explain(error, largest_body_);
    // Beast would wait without end for the rest of a chunk's own header, or of the trailer.
    if (input_.size() > kMaxHeaderBytes) return Explain(http::error::header_limit, largest_body_);
    return std::nullopt;
  }

  IncomingRequest& current() override { return parser_->incoming; }

  void Next() override {
    parser_.emplace(largest_body_.bytes);
    header_bytes_ = 0;
    if (input_.size() == 0) input_ = beast::flat_buffer();
  }

 private:
  const SizeLimit largest_body_;
  beast::flat_buffer input_;
  std::optional<Parser> parser_{std::in_place, largest_body_.bytes};
  size_t header_bytes_ = 0;
};

}  // namespace

std::unique_ptr<RequestReader> RequestReader::Create(SizeLimit largest_body) {
  return std::make_unique<BeastReader>(largest_body);
}

}  // namespace conclave::net
