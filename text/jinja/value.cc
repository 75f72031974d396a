#include "text/jinja/value.h"

#include <algorithm>
#include <array>

#include "text/jinja/error.h"
#include "text/jinja/operators.h"

namespace conclave::text::jinja {
namespace {

// Roughly what the allocator and the reference count add to each object.
constexpr size_t kOverheadBytes = 96;

template <typename Contents>
struct Boxed {
  Boxed(Contents boxed, size_t bytes) : reservation(bytes), contents(std::move(boxed)) {}

  Reservation reservation;
  Contents contents;
};

}  // namespace

template <typename Contents>
Value Value::Box(Type type, Contents contents, size_t bytes, int depth) {
  if (depth > kMaxValueDepth) Fail("a value is nested more than {} levels deep", kMaxValueDepth);
  Value value;
  value.type_ = type;
  value.depth_ = depth;
  value.data_ = std::make_shared<Boxed<Contents>>(std::move(contents), kOverheadBytes + bytes);
  return value;
}

template <typename Contents>
Contents& Value::Unbox(bool has_type, std::string_view expected) const {
  if (!has_type) Reject(expected);
  return static_cast<Boxed<Contents>*>(std::get<0>(data_).get())->contents;
}

Value::Value(std::string text) {
  const size_t bytes = text.capacity();
  *this = Box(Type::kString, std::move(text), bytes, 0);
}

Value Value::Undefined(const Value& name) {
  Value value = name.is(Type::kString) ? name : Value();
  value.type_ = Type::kUndefined;
  value.is_markup_ = false;
  return value;
}

Value Value::None() {
  Value value;
  value.type_ = Type::kNone;
  return value;
}

Value Value::Markup(std::string text) {
  Value value(std::move(text));
  value.is_markup_ = true;
  return value;
}

Value Value::List(Items items, Type type) {
  Budget::Spend(items.size());
  int depth = 0;
  for (const Value& item : items) depth = std::max(depth, item.depth_);
  const size_t bytes = items.capacity() * sizeof(Value);
  return Box(type, std::move(items), bytes, depth + 1);
}

Value Value::Dict(Entries entries) {
  Budget::Spend(entries.size());
  int depth = 0;
  for (const auto& [key, value] : entries) depth = std::max({depth, key.depth_, value.depth_});
  const size_t bytes = entries.capacity() * sizeof(Entries::value_type);
  return Box(Type::kDict, std::move(entries), bytes, depth + 1);
}

Value Value::Namespace() { return Box(Type::kNamespace, Entries(), 0, kNamespaceDepth); }

Value Value::OfLoop(std::shared_ptr<Loop> loop, const Value& captured) {
  return Box(Type::kLoop, std::move(loop), 0, captured.depth_ + 1);
}

Value Value::Function(Callable callable, const Value& captured) {
  return Box(Type::kFunction, std::move(callable), 0, captured.depth_ + 1);
}

std::string_view Value::type_name() const {
  constexpr std::array kNames = {
      "undefined", "none",   "a boolean",   "an integer", "a float",     "a string", "a list",
      "a tuple",   "a view", "a generator", "a dict",     "a namespace", "a loop",   "a function"};
  return kNames[static_cast<size_t>(type_)];
}

bool Value::IsTrue() const {
  if (is_number()) return number() != 0;
  if (is(Type::kString)) return !string().empty();
  if (is(Type::kDict)) return !entries().empty();
  if (has_items()) return is(Type::kGenerator) || !items().empty();
  return !is(Type::kUndefined) && !is(Type::kNone);
}

bool Value::IsSameObject(const Value& other) const {
  return type_ == other.type_ && data_ == other.data_;
}

Integer Value::integer() const {
  if (!is_integral()) Reject("an integer");
  return std::get<Integer>(data_);
}

int64_t Value::clamped_integer() const {
  constexpr Integer kLimit = Integer{1} << 60;
  return static_cast<int64_t>(std::clamp(integer(), -kLimit, kLimit));
}

double Value::number() const {
  if (!is_number()) Reject("a number");
  return is(Type::kFloat) ? std::get<double>(data_) : static_cast<double>(integer());
}

const std::string& Value::string() const {
  return Unbox<std::string>(is(Type::kString), "a string");
}

const Items& Value::items() const { return Unbox<Items>(has_items(), "a list"); }

const Entries& Value::entries() const {
  return Unbox<Entries>(is(Type::kDict) || is(Type::kNamespace), "a dict");
}

Loop& Value::loop() const { return *Unbox<std::shared_ptr<Loop>>(is(Type::kLoop), "a loop"); }

Value Value::Call(const Arguments& arguments) const {
  return Unbox<Callable>(is(Type::kFunction), "a function")(arguments);
}

void Value::SetAttribute(const Value& name, Value value) const {
  auto& attributes = Unbox<Entries>(is(Type::kNamespace), "a namespace");
  if (value.depth_ >= kNamespaceDepth) {
    Fail("a namespace cannot hold a namespace, or a value nested {} levels deep", kNamespaceDepth);
  }
  const size_t before = attributes.capacity();
  SetEntry(attributes, name, std::move(value));
  static_cast<Boxed<Entries>*>(std::get<0>(data_).get())
      ->reservation.Grow((attributes.capacity() - before) * sizeof(Entries::value_type));
}

void Value::RequireDefined() const {
  if (!is(Type::kUndefined)) return;
  if (std::get<0>(data_) == nullptr) Fail("a value is undefined");
  Fail("'{}' is undefined", std::string_view(Unbox<std::string>(true, "")).substr(0, 100));
}

void Value::Reject(std::string_view expected) const {
  RequireDefined();
  Fail("expected {}, found {}", expected, type_name());
}

}  // namespace conclave::text::jinja
