// Typed access to a JSON object that came from outside.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "base/json.h"
#include "base/json_text.h"

namespace conclave::frontend {

// A value, and the path to it. Null counts as absent. A read that fails gives nothing and records a
// fault that names the path, so a parser reads every field and needs no error path of its own.
//
// No tree is built, so what is never read costs nothing. What is read is charged to the thread's
// request until the reading ends.
class JsonField {
 public:
  // Parses `text`, and shows `read` the object. Returns the first fault. No field outlives the
  // call.
  static absl::Status Read(std::string_view text,
                           const std::function<void(const JsonField& object)>& read);

  bool given() const { return !value_.is_null(); }
  bool is_string() const { return value_.is_string(); }
  bool is_list() const { return value_.is_array(); }
  // Whether it is absent, or equals an element of the JSON list.
  bool IsAbsentOrAmong(std::string_view list) const;

  // A member of this object. All members of an absent object are absent.
  JsonField operator[](std::string_view name) const;
  // Of the names that several APIs have for one member, the first that is there.
  JsonField FirstGiven(std::initializer_list<std::string_view> names) const;
  // The first item of this list. Absent if there is none.
  JsonField front() const;
  // How many items this list has. 0 for any other value.
  size_t CountItems() const { return is_list() ? value_.CountChildren() : 0; }
  // These two visit nothing in an absent value, and stop at a fault.
  void ForEachItem(const std::function<void(const JsonField& item)>& visit) const;
  void ForEachMember(
      const std::function<void(std::string_view name, const JsonField& member)>& visit) const;

  // `Value` is bool, float, int32_t, int64_t or std::string. As in Python, 5.0 is a fine integer.
  template <typename Value>
  std::optional<Value> As() const;
  // A list of int32_t or of std::string. Empty if it is absent.
  template <typename Value>
  std::vector<Value> AsList() const;
  // An object as JSON, with its members in their order.
  std::optional<std::string> AsObjectText() const;
  // The same, but a string is taken to hold the JSON.
  std::optional<std::string> AsJsonText() const;
  // Any value as JSON.
  std::string Dump() const;

  // Returns this field, after recording a fault if it is absent.
  const JsonField& Required() const;
  // The fault's message is the path and then the complaint.
  void Refuse(std::string_view complaint) const;
  void Mistyped(std::string_view expected) const;

 private:
  struct Reading;
  using Members = std::vector<std::pair<std::string, JsonText>>;

  JsonField(JsonText value, std::string path, Reading& reading)
      : value_(value), path_(std::move(path)), reading_(reading) {}

  JsonField Item(size_t index, JsonText value) const;
  JsonField Member(std::string_view name, JsonText value) const;
  const Members& members() const;
  // Each records a fault if there is no room.
  bool Afford(size_t bytes) const;
  bool AffordItems(size_t count) const;
  // Each records a fault if the value is of another kind, but not if it is absent.
  bool ExpectList() const;
  bool ExpectObject() const;

  JsonText value_;
  std::string path_;
  Reading& reading_;
  mutable std::optional<Members> members_;  // found at the first look-up
};

// For a field of a gRPC message that holds a JSON object. The error blames it.
absl::StatusOr<OrderedJson> ParseObjectField(std::string_view field, std::string_view text);

}  // namespace conclave::frontend
