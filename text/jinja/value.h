// The Python values that a template can see. Copies share their contents, and all but namespaces
// and loops are immutable.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "text/jinja/budget.h"

namespace conclave::text::jinja {

class Value;
class Loop;
struct Arguments;

// Wide enough for every integer of JSON, signed or not.
using Integer = __int128_t;
using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;
using Callable = std::function<Value(const Arguments&)>;

// Printing, comparing and destroying a value recurse, so its nesting is limited.
inline constexpr int kMaxValueDepth = 512;
// A namespace counts as this deep and holds only what is shallower, so none can contain itself.
inline constexpr int kNamespaceDepth = 256;

enum class Type : uint8_t {
  kUndefined,
  kNone,
  kBoolean,
  kInteger,
  kFloat,
  kString,
  kList,
  kTuple,
  kView,       // what dict.items() gives: it has a length but no index
  kGenerator,  // what `map` gives: it has neither, and is true even when empty
  kDict,
  kNamespace,
  kLoop,
  kFunction,
};

class Value {
 public:
  Value() = default;  // undefined
  Value(bool boolean) : type_(Type::kBoolean), data_(Integer{boolean}) {}
  Value(Integer integer) : type_(Type::kInteger), data_(integer) {}
  Value(int integer) : Value(Integer{integer}) {}
  Value(size_t integer) : Value(Integer{integer}) {}
  Value(double number) : type_(Type::kFloat), data_(number) {}
  // Text is UTF-8.
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}

  // `name` is what was looked up, for the error if this value is used.
  static Value Undefined(const Value& name);
  static Value None();
  // A string that `safe` has marked. Adding another string to it escapes that one.
  static Value Markup(std::string text);
  static Value List(Items items, Type type = Type::kList);
  // The keys must be distinct.
  static Value Dict(Entries entries);
  static Value Namespace();
  // `captured` is the deepest value that the object keeps alive.
  static Value OfLoop(std::shared_ptr<Loop> loop, const Value& captured);
  static Value Function(Callable callable, const Value& captured = None());

  Type type() const { return type_; }
  std::string_view type_name() const;
  bool is(Type type) const { return type_ == type; }
  // As in Python, a boolean is an integer.
  bool is_integral() const { return is(Type::kBoolean) || is(Type::kInteger); }
  bool is_number() const { return is_integral() || is(Type::kFloat); }
  bool is_list_or_tuple() const { return is(Type::kList) || is(Type::kTuple); }
  bool has_items() const { return type_ >= Type::kList && type_ <= Type::kGenerator; }
  bool is_markup() const { return is_markup_; }
  bool IsTrue() const;
  bool IsSameObject(const Value& other) const;

  // Each of these throws if the value is of another type.
  Integer integer() const;
  int64_t clamped_integer() const;  // small enough that sums of a few cannot overflow
  double number() const;
  const std::string& string() const;
  const Items& items() const;
  const Entries& entries() const;  // of a dict or a namespace
  Loop& loop() const;
  Value Call(const Arguments& arguments) const;
  void SetAttribute(const Value& name, Value value) const;

  // Throws "expected ..., found ...", or that the value is undefined.
  [[noreturn]] void Reject(std::string_view expected) const;
  void RequireDefined() const;

 private:
  template <typename Contents>
  static Value Box(Type type, Contents contents, size_t bytes, int depth);
  template <typename Contents>
  Contents& Unbox(bool has_type, std::string_view expected) const;

  Type type_ = Type::kUndefined;
  bool is_markup_ = false;
  int depth_ = 0;
  std::variant<std::shared_ptr<void>, Integer, double> data_;
};

}  // namespace conclave::text::jinja
