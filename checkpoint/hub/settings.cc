#include "checkpoint/hub/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <initializer_list>
#include <system_error>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include "base/file.h"
#include "base/printable.h"
#include "base/status.h"

namespace conclave::checkpoint {
namespace {

// The first of the variables that is set and not empty.
std::string Variable(std::initializer_list<const char*> names, std::string fallback = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

bool IsOn(std::initializer_list<const char*> names) {
  const std::string value = absl::AsciiStrToLower(Variable(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::string HomeFolder() {
  if (std::string home = Variable({"HOME"}); !home.empty()) return home;
  passwd entry = {};
  passwd* found = nullptr;
  std::array<char, 4096> strings;
  getpwuid_r(getuid(), &entry, strings.data(), strings.size(), &found);
  return found != nullptr ? found->pw_dir : ".";
}

// No shell has expanded a tilde that comes from a unit file or a container's settings.
std::filesystem::path PathVariable(std::initializer_list<const char*> names,
                                   const std::filesystem::path& fallback) {
  const std::string path = Variable(names, fallback.string());
  return path == "~" || path.starts_with("~/") ? HomeFolder() + path.substr(1) : path;
}

absl::StatusOr<std::chrono::seconds> Timeout(const char* name) {
  constexpr int64_t kLongest = 24 * 60 * 60;
  const std::string text = Variable({name}, "10");
  int64_t seconds = 0;
  if (!absl::SimpleAtoi(text, &seconds) || seconds < 1) {
    return InvalidArgument("{}: expected a whole number of seconds above 0, found \"{}\"", name,
                           Printable(text));
  }
  return std::chrono::seconds(std::min(seconds, kLongest));
}

absl::StatusOr<int> ReservePercent() {
  const std::string text = Variable({"CONCLAVE_DISK_RESERVE_PERCENT"}, "0");
  int percent = 0;
  if (absl::SimpleAtoi(text, &percent) && percent >= 0 && percent < 100) return percent;
  return InvalidArgument(
      "CONCLAVE_DISK_RESERVE_PERCENT: expected a whole number from 0 to 99, found \"{}\"",
      Printable(text));
}

absl::StatusOr<std::string> CleanToken(std::string token) {
  absl::StripAsciiWhitespace(&token);
  // The token goes into a header, and never into a message.
  if (!std::ranges::all_of(token, absl::ascii_isgraph)) {
    return InvalidArgument(
        "expected one word as the Hugging Face token, found spaces or control characters. Correct "
        "HF_TOKEN or the token file");
  }
  return token;
}

absl::StatusOr<std::string> ChooseToken(const std::filesystem::path& home,
                                        std::filesystem::path& file) {
  // This is --hf-token, in a form that the workers of `serve` inherit.
  if (const std::string given = Variable({"CONCLAVE_HF_TOKEN"}); !given.empty()) {
    return CleanToken(given);
  }
  if (IsOn({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return "";
  if (const std::string set = Variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}); !set.empty()) {
    return CleanToken(set);
  }
  file = PathVariable({"HF_TOKEN_PATH"}, home / "token");
  return ReadTokenFile(file);
}

}  // namespace

absl::StatusOr<std::string> ReadTokenFile(const std::filesystem::path& path) {
  return CleanToken(ReadTextStream(path, 1 << 16).value_or(""));
}

absl::StatusOr<HubSettings> HubSettingsFromEnvironment() {
  HubSettings settings = {
      .endpoint = Variable({"HF_ENDPOINT"}, "https://huggingface.co"),
      .login_client =
          Variable({"HF_DEVICE_CODE_OAUTH_CLIENT_ID"}, "26be6b09-91c5-47da-9861-d2d2bb7a7e36"),
      .ca_bundle = Variable({"CURL_CA_BUNDLE", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"}),
      .offline = IsOn({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"})};
  if (!settings.endpoint.starts_with("https://") && !settings.endpoint.starts_with("http://")) {
    return InvalidArgument(
        "HF_ENDPOINT: expected an address that starts with https://, found \"{}\"",
        Printable(settings.endpoint));
  }
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();

  const std::filesystem::path home =
      PathVariable({"HF_HOME"}, PathVariable({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  std::error_code error;
  settings.cache = std::filesystem::absolute(
      PathVariable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"), error);
  if (error) return FailedPrecondition("cannot find the Hugging Face cache: {}", error.message());

  ASSIGN_OR_RETURN(settings.token, ChooseToken(home, settings.token_file));
  ASSIGN_OR_RETURN(settings.reserve_percent, ReservePercent());
  ASSIGN_OR_RETURN(settings.query_timeout, Timeout("HF_HUB_ETAG_TIMEOUT"));
  ASSIGN_OR_RETURN(settings.download_timeout, Timeout("HF_HUB_DOWNLOAD_TIMEOUT"));
  return settings;
}

}  // namespace conclave::checkpoint
