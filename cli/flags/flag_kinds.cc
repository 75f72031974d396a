#include "cli/flags/flag_kinds.h"

#include <charconv>

#include "base/status.h"
#include "cli/flags/json_members.h"

namespace conclave::cli {

std::string CheckHostAndPort(const std::string& text) {
  const size_t colon = text.rfind(':');
  uint16_t port = 0;
  const char* const end = text.data() + text.size();
  const bool valid = colon != std::string::npos && colon > 0 &&
                     text.find('/') == std::string::npos &&
                     std::from_chars(&text[colon + 1], end, port).ptr == end && port > 0;
  return valid ? "" : "expected HOST:PORT, such as 127.0.0.1:50051";
}

std::string CheckNotEmpty(const std::string& text) { return text.empty() ? "it is empty" : ""; }

std::string CheckJsonObject(const std::string& text) {
  return std::string(Message(MembersOf(text).status()));
}

CLI::Option* AsList(CLI::Option* option) {
  return option->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)->allow_extra_args(false);
}

CLI::Option* AddCount(CLI::App& app, const std::string& name, int& value, int most,
                      const std::string& help) {
  return app.add_option(name, value, help)->check(CLI::Range(1, most).description(""));
}

void AddTimeout(CLI::App& app, const std::string& name, int& seconds, const std::string& help) {
  AddCount(app, name, seconds, kSecondsInADay, help)->capture_default_str();
}

void AddPort(CLI::App& app, const std::string& name, int& port, const std::string& help) {
  app.add_option(name, port, help)
      ->check(CLI::Range(0, 65535).description(""))
      ->capture_default_str();
}

}  // namespace conclave::cli
