#include "checkpoint/hub/login.h"

#include <fcntl.h>

#include <algorithm>
#include <ctime>
#include <map>
#include <optional>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>
#include <spdlog/spdlog.h>

#include "base/file.h"
#include "base/json.h"
#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/files/open_file.h"
#include "checkpoint/hub/http.h"
#include "checkpoint/hub/rate_limit.h"

namespace conclave::checkpoint {
namespace {

namespace fs = std::filesystem;

// A download may take hours.
constexpr int64_t kMarginSeconds = int64_t{24} * 60 * 60;
constexpr size_t kMaxBytes = 1 << 20;
constexpr int kLockAttempts = 300;

// A section of the INI file stored_tokens.
struct Login {
  std::string heading;
  std::map<std::string, std::string> fields;

  std::optional<int64_t> SecondsLeft() const {
    const auto field = fields.find("expires_at");
    int64_t time = 0;
    if (field == fields.end() || !absl::SimpleAtoi(field->second, &time)) return std::nullopt;
    return std::max<int64_t>(time, 0) - std::time(nullptr);
  }
};

fs::path StorePath(const HubSettings& settings) {
  return settings.token_file.parent_path() / "stored_tokens";
}

std::string Stripped(std::string text) {
  absl::StripAsciiWhitespace(&text);
  return text;
}

std::vector<Login> ReadLogins(const HubSettings& settings) {
  const std::vector<std::string> lines =
      absl::StrSplit(ReadTextFile(StorePath(settings), kMaxBytes).value_or(""), '\n');
  std::vector<Login> logins;
  for (const std::string& line : lines) {
    if (line.starts_with('[')) {
      logins.push_back({.heading = Stripped(line)});
    } else if (const size_t sign = line.find('='); sign != line.npos && !logins.empty()) {
      logins.back().fields[Stripped(line.substr(0, sign))] = Stripped(line.substr(sign + 1));
    }
  }
  return logins;
}

std::string Serialized(const std::vector<Login>& logins) {
  std::string text;
  for (const Login& login : logins) {
    text += login.heading + "\n";
    for (const auto& [key, value] : login.fields) text += fmt::format("{} = {}\n", key, value);
    text += "\n";
  }
  return text;
}

// Null if there is none.
Login* FindLogin(std::vector<Login>& logins, const std::string& token) {
  const auto found = std::ranges::find_if(logins, [&](const Login& login) {
    return login.fields.contains("hf_token") && login.fields.at("hf_token") == token;
  });
  return found == logins.end() ? nullptr : &*found;
}

std::string WordAt(const Json& object, const char* key) {
  const auto value = object.find(key);
  const std::string word = value != object.end() && value->is_string() ? *value : "";
  return std::ranges::all_of(word, absl::ascii_isgraph) ? word : "";
}

absl::Status Exchange(HubSettings settings, Login& login) {
  settings.token.clear();
  std::string body;
  const HttpRequest request = {
      .url = settings.endpoint + "/oauth/token",
      .form =
          fmt::format("grant_type=refresh_token&refresh_token={}&client_id={}",
                      UrlEncoded(login.fields["refresh_token"]), UrlEncoded(settings.login_client)),
      .timeout = settings.query_timeout,
      .on_body = [&](uint64_t /*offset*/, std::string_view bytes) {
        body += bytes;
        return body.size() <= kMaxBytes ? absl::OkStatus() : Unavailable("the reply is too long");
      }};
  ASSIGN_OR_RETURN(const HttpReply reply, HttpClient(settings).Send(request));
  const Json granted = ParseJson(body).value_or(Json());
  if (WordAt(granted, "access_token").empty()) {
    return Unavailable("{} gave no new token (HTTP {})", Printable(settings.endpoint),
                       reply.status);
  }
  login.fields["hf_token"] = WordAt(granted, "access_token");
  if (const std::string next = WordAt(granted, "refresh_token"); !next.empty()) {
    login.fields["refresh_token"] = next;
  }
  login.fields.erase("expires_at");
  if (const Json life = granted.value("expires_in", Json()); life.is_number_integer()) {
    login.fields["expires_at"] = std::to_string(std::time(nullptr) + life.get<int32_t>());
  }
  return absl::OkStatus();
}

// In place, so that the file keeps its owner and mode, and may be a mount of its own.
absl::Status Overwrite(const OpenFile& file, std::string_view text) {
  RETURN_IF_ERROR(file.WriteAt(0, text));
  return file.Resize(text.size());
}

absl::StatusOr<std::string> Renew(const HubSettings& settings) {
  // The hub may accept a refresh token only once. So nothing is asked for that could not be saved,
  // and only under huggingface_hub's lock.
  const fs::path path = StorePath(settings);
  ASSIGN_OR_RETURN(const OpenFile store, OpenFile::Open(path, O_WRONLY));
  ASSIGN_OR_RETURN(const OpenFile token_file, OpenFile::Open(settings.token_file, O_WRONLY));
  ASSIGN_OR_RETURN(const OpenFile lock, OpenFile::Open(path.string() + ".lock", O_RDWR | O_CREAT));
  for (int attempt = 1; !lock.TryLock(); ++attempt) {
    if (attempt == kLockAttempts) return Unavailable("another process keeps it locked");
    RETURN_IF_ERROR(Sleep(std::chrono::milliseconds(100), nullptr));
  }

  std::vector<Login> logins = ReadLogins(settings);
  Login* const login = FindLogin(logins, settings.token);
  // Another process has renewed it.
  if (login == nullptr) return ReadTokenFile(settings.token_file);
  RETURN_IF_ERROR(Exchange(settings, *login));
  RETURN_IF_ERROR(Overwrite(store, Serialized(logins)));
  RETURN_IF_ERROR(Overwrite(token_file, login->fields["hf_token"]));
  return login->fields["hf_token"];
}

}  // namespace

std::string CurrentToken(const HubSettings& settings) {
  if (settings.token_file.empty() || settings.token.empty()) return settings.token;
  std::vector<Login> logins = ReadLogins(settings);
  const Login* const login = FindLogin(logins, settings.token);
  // The file is read again, since another process may have renewed the token just now.
  if (login == nullptr && !logins.empty()) {
    return ReadTokenFile(settings.token_file).value_or(settings.token);
  }
  const std::optional<int64_t> left = login != nullptr ? login->SecondsLeft() : std::nullopt;
  if (!left || *left > kMarginSeconds) return settings.token;

  const absl::StatusOr<std::string> renewed = login->fields.contains("refresh_token")
                                                  ? Renew(settings)
                                                  : NotFound("it has no refresh token");
  if (renewed.ok()) return *renewed;
  spdlog::warn("Your Hugging Face login {} and cannot be renewed: {}. Run `hf auth login`",
               *left > 0 ? "expires soon" : "has expired", Message(renewed.status()));
  return *left > 0 ? settings.token : "";
}

}  // namespace conclave::checkpoint
