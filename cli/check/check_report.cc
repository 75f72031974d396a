#include "cli/check/check_report.h"

#include <algorithm>
#include <string_view>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/printable.h"

namespace conclave::cli {
namespace {

using Row = std::vector<std::string>;

// 131,072
std::string Count(uint64_t number) {
  std::string digits = std::to_string(number);
  for (size_t at = digits.size(); at > 3; at -= 3) digits.insert(at - 3, ",");
  return digits;
}

std::string Counted(uint64_t number, std::string_view noun) {
  return fmt::format("{} {}{}", Count(number), noun, number == 1 ? "" : "s");
}

// All zeros for a dense model.
model::MoeSpec FirstMoe(const model::ModelDescription& model) {
  const auto layer = std::ranges::find_if(model.layers, &model::LayerSpec::moe);
  return layer == model.layers.end() ? model::MoeSpec{} : *layer->moe();
}

// `alignment` has a < or a > for each column.
std::string Section(std::string_view title, std::string_view alignment,
                    const std::vector<Row>& rows) {
  if (rows.empty()) return "";
  std::vector<size_t> widths(alignment.size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text = fmt::format("{}\n", title);
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - row[i].size(), ' ');
      text += "  " + (alignment[i] == '<' ? row[i] + padding : padding + row[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
    text += '\n';
  }
  return text + '\n';
}

std::string ModelSection(const CheckReport& report, const model::ModelDescription& model) {
  std::vector<Row> rows = {
      {"family", fmt::format("{}, {}", model.family, Counted(model.main_layers(), "layer"))}};
  if (model.has_mtp_block()) rows.front().back() += " and an MTP block";
  if (model.has_dspark()) rows.front().back() += " and a DSpark drafter";
  if (const model::MoeSpec moe = FirstMoe(model); moe.experts > 0) {
    rows.push_back(
        {"experts", fmt::format("{} a layer, {} a token", moe.experts, moe.experts_per_token)});
  }
  rows.push_back({"context", "up to " + Counted(model.max_positions, "token")});
  if (!report.commit.empty()) rows.push_back({"commit", report.commit});
  return Section(Printable(report.model), "<<", rows);
}

std::string FormatSection(const std::vector<checkpoint::FormatUse>& formats) {
  std::vector<Row> rows;
  rows.reserve(formats.size());
  for (const checkpoint::FormatUse& use : formats) {
    rows.push_back({use.kind, use.format,
                    Count(use.matrices) + (use.matrices == 1 ? " matrix  " : " matrices"),
                    PrintableBytes(use.bytes)});
  }
  return Section("Formats", "<<>>", rows);
}

std::string ListSection(std::string_view title, const std::vector<std::string>& lines) {
  std::vector<Row> rows;
  rows.reserve(lines.size());
  for (const std::string& line : lines) rows.push_back({"- " + line});
  return Section(title, "<", rows);
}

std::string ShareSection(const RankShare& share) {
  std::string title = share.ranks == 1 ? "One rank" : fmt::format("Each of {} ranks", share.ranks);
  if (share.group_size > 1 && share.group_size < share.ranks) {
    title += fmt::format(", in groups of {}", share.group_size);
  }
  std::string weights = PrintableBytes(share.replicated_bytes + share.expert_bytes);
  if (share.group_size > 1) {
    weights +=
        fmt::format(": {} replicated, and up to {} of experts",
                    PrintableBytes(share.replicated_bytes), PrintableBytes(share.expert_bytes));
  }
  const std::string cache = fmt::format(
      "{} a token, in {}", PrintableBytes(share.cache_bytes_per_token), share.cache_type);
  std::vector<Row> rows = {{"weights", weights}, {"KV cache", cache}};
  if (share.host_table_bytes > 0) {
    rows.push_back({"host memory",
                    PrintableBytes(share.host_table_bytes) + " of n-gram tables, once a machine"});
  }
  return Section(title, "<<", rows);
}

Row DeviceRow(const DeviceFit& fit) {
  Row row = {fit.device == "cpu" ? "cpu (here)" : fit.device};
  for (const uint64_t bytes : {fit.budget_bytes, fit.working_bytes}) {
    row.push_back(bytes > 0 ? PrintableBytes(bytes) : "-");
  }
  if (fit.obstacle) {
    row.insert(row.end(), 4, "-");
    row.emplace_back("no");
    if (!fit.advice.empty()) {
      row.back() += fmt::format("; add {}", fmt::join(fit.advice, " "));
    } else if (fit.fitting_group) {
      row.back() += fmt::format("; {} such ranks would", *fit.fitting_group);
    }
    return row;
  }
  std::vector<std::string> requests;
  requests.reserve(fit.requests.size());
  for (const auto& [tokens, count] : fit.requests) {
    requests.push_back(fmt::format("{} of {}", Count(count), Count(tokens)));
  }
  row.insert(
      row.end(),
      {Count(fit.cache_tokens), Count(fit.max_model_len), fmt::to_string(fmt::join(requests, "; ")),
       Counted(fit.spare_ranks, "lost rank"),
       fit.advice.empty() ? "yes" : fmt::format("barely; add {}", fmt::join(fit.advice, " "))});
  return row;
}

std::string DeviceSection(const std::vector<DeviceFit>& devices) {
  std::vector<Row> rows = {{"device", "usable", "activations", "KV cache tokens", "context",
                            "requests at once", "survives", "fits"}};
  for (const DeviceFit& fit : devices) rows.push_back(DeviceRow(fit));
  return Section("Memory of a rank", "<>>>><<<", rows);
}

template <typename Value>
OrderedJson OrNull(const std::optional<Value>& value) {
  return value ? OrderedJson(*value) : OrderedJson();
}

OrderedJson ToJson(const model::ModelDescription& model) {
  const model::MoeSpec moe = FirstMoe(model);
  return {{"family", model.family},
          {"layers", model.main_layers()},
          {"mtp_block", model.has_mtp_block()},
          {"dspark", model.has_dspark()},
          {"experts", moe.experts},
          {"experts_per_token", moe.experts_per_token},
          {"max_positions", model.max_positions}};
}

OrderedJson ToJson(const checkpoint::FormatUse& use) {
  return {
      {"kind", use.kind}, {"format", use.format}, {"matrices", use.matrices}, {"bytes", use.bytes}};
}

OrderedJson ToJson(const RankShare& share) {
  return {{"data_parallel_size", share.ranks},
          {"expert_parallel_size", share.group_size},
          {"weight_bytes", share.replicated_bytes + share.expert_bytes},
          {"expert_bytes", share.expert_bytes},
          {"host_table_bytes", share.host_table_bytes},
          {"kv_cache_dtype", share.cache_type},
          {"kv_bytes_per_token", share.cache_bytes_per_token}};
}

OrderedJson ToJson(const DeviceFit& fit) {
  OrderedJson requests = OrderedJson::array();
  for (const auto& [tokens, count] : fit.requests) {
    requests.push_back({{"tokens", tokens}, {"requests", count}});
  }
  return {{"device", fit.device},
          {"fits", !fit.obstacle},
          {"usable_bytes", fit.budget_bytes},
          {"activation_bytes", fit.working_bytes},
          {"kv_cache_tokens", fit.cache_tokens},
          {"max_model_len", fit.max_model_len},
          {"max_num_batched_tokens", fit.step_tokens},
          {"requests_at_once", requests},
          {"spare_ranks", fit.spare_ranks},
          {"reason", OrNull(fit.obstacle)},
          {"ranks_that_fit", OrNull(fit.fitting_group)},
          {"advice", fit.advice}};
}

template <typename Item>
OrderedJson ToJson(const std::vector<Item>& items) {
  OrderedJson list = OrderedJson::array();
  for (const Item& item : items) list.push_back(ToJson(item));
  return list;
}

}  // namespace

std::string ReportAsText(const CheckReport& report) {
  if (!report.description) return "";
  std::string text = ModelSection(report, *report.description) + FormatSection(report.formats) +
                     ListSection("Warnings", report.diagnosis.warnings) +
                     ListSection("Notices", report.diagnosis.notices);
  if (report.share) text += ShareSection(*report.share) + DeviceSection(report.devices);
  if (report.diagnosis.faults.empty()) {
    const bool fits_nowhere = std::ranges::all_of(
        report.devices, [](const DeviceFit& fit) { return fit.obstacle.has_value(); });
    text += fmt::format(
        "{} {}{}\n", Printable(report.model),
        report.from_config_alone ? "describes a model that can be served" : "can be loaded",
        fits_nowhere ? ", but with these flags it fits none of these devices" : "");
  }
  return text;
}

std::string ReportAsJson(const CheckReport& report) {
  const OrderedJson object = {
      {"model", report.model},
      {"commit", report.commit.empty() ? OrderedJson() : OrderedJson(report.commit)},
      {"loadable", report.diagnosis.faults.empty()},
      {"faults", report.diagnosis.faults},
      {"warnings", report.diagnosis.warnings},
      {"notices", report.diagnosis.notices},
      {"architecture", report.description ? ToJson(*report.description) : OrderedJson()},
      {"formats", ToJson(report.formats)},
      {"rank", report.share ? ToJson(*report.share) : OrderedJson()},
      {"devices", ToJson(report.devices)},
      {"from_config_alone", report.from_config_alone}};
  // A folder's name need not be UTF-8.
  return object.dump(2, ' ', /*ensure_ascii=*/true, OrderedJson::error_handler_t::replace) + '\n';
}

}  // namespace conclave::cli
