// Kinds of flag that several subcommands have. A check returns its complaint, or nothing.
#pragma once

#include <string>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

namespace conclave::cli {

inline constexpr int kSecondsInADay = 86400;

std::string CheckHostAndPort(const std::string& text);
std::string CheckNotEmpty(const std::string& text);
std::string CheckJsonObject(const std::string& text);
// Each value comes with its own flag, and CLI11 leaves one such as [a,b] as it is.
CLI::Option* AsList(CLI::Option* option);
CLI::Option* AddCount(CLI::App& app, const std::string& name, int& value, int most,
                      const std::string& help);
void AddTimeout(CLI::App& app, const std::string& name, int& seconds, const std::string& help);
void AddPort(CLI::App& app, const std::string& name, int& port, const std::string& help);

}  // namespace conclave::cli
