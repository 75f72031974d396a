// What can follow `is`.
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace conclave::text::jinja {
namespace {

template <Type... kTypes>
Value HasType(const Value& value, const Arguments& arguments) {
  arguments.ExpectNone();
  return (value.is(kTypes) || ...);
}

template <Relation kRelation, bool kExpected = true>
Value Holds(const Value& value, const Arguments& arguments) {
  return kRelation(value, arguments.Bind({"other"})[0]) == kExpected;
}

bool IsDefined(const Value& value) { return !value.is(Type::kUndefined); }
bool IsTrue(const Value& value) { return value.IsSameObject(true); }
bool IsFalse(const Value& value) { return value.IsSameObject(false); }
bool IsOdd(const Value& value) { return Equal(Modulo(value, 2), 1); }
bool IsEven(const Value& value) { return Equal(Modulo(value, 2), 0); }
Value IsLower(const Value& value) {
  return FindMethod(Type::kString, "islower")(ToText(value), {});
}
Value IsUpper(const Value& value) {
  return FindMethod(Type::kString, "isupper")(ToText(value), {});
}
bool IsDivisible(const Value& value, const Value& by) { return Equal(Modulo(value, by), 0); }
bool IsSame(const Value& value, const Value& other) { return value.IsSameObject(other); }
bool Greater(const Value& high, const Value& low) { return Less(low, high); }
bool GreaterOrEqual(const Value& high, const Value& low) { return LessOrEqual(low, high); }

// Jinja asks Python what an object can do, and its undefined offers to do nearly everything.
constexpr NamedBuiltin kTests[] = {
    {"!=", Holds<Equal, false>},
    {"<", Holds<Less>},
    {"<=", Holds<LessOrEqual>},
    {"==", Holds<Equal>},
    {">", Holds<Greater>},
    {">=", Holds<GreaterOrEqual>},
    {"boolean", HasType<Type::kBoolean>},
    {"callable", HasType<Type::kUndefined, Type::kFunction, Type::kLoop>},
    {"defined", WithoutArguments<IsDefined>},
    {"divisibleby", Holds<IsDivisible>},
    {"eq", Holds<Equal>},
    {"equalto", Holds<Equal>},
    {"even", WithoutArguments<IsEven>},
    {"false", WithoutArguments<IsFalse>},
    {"float", HasType<Type::kFloat>},
    {"ge", Holds<GreaterOrEqual>},
    {"greaterthan", Holds<Greater>},
    {"gt", Holds<Greater>},
    {"in", Holds<IsIn>},
    {"integer", HasType<Type::kInteger>},
    {"iterable", HasType<Type::kUndefined, Type::kString, Type::kList, Type::kTuple, Type::kView,
                         Type::kGenerator, Type::kDict, Type::kLoop>},
    {"le", Holds<LessOrEqual>},
    {"lessthan", Holds<Less>},
    {"lower", WithoutArguments<IsLower>},
    {"lt", Holds<Less>},
    {"mapping", HasType<Type::kDict>},
    {"ne", Holds<Equal, false>},
    {"none", HasType<Type::kNone>},
    {"number", HasType<Type::kBoolean, Type::kInteger, Type::kFloat>},
    {"odd", WithoutArguments<IsOdd>},
    {"sameas", Holds<IsSame>},
    {"sequence", HasType<Type::kUndefined, Type::kString, Type::kList, Type::kTuple, Type::kDict>},
    {"string", HasType<Type::kString>},
    {"true", WithoutArguments<IsTrue>},
    {"undefined", HasType<Type::kUndefined>},
    {"upper", WithoutArguments<IsUpper>},
};

}  // namespace

Builtin FindTest(std::string_view name) { return FindIn(kTests, name); }

}  // namespace conclave::text::jinja
