// A parsed template.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace conclave::text::jinja {

// Each form says what its operands are. Names are string values, so that using one allocates
// nothing.
struct Expression {
  struct Literal {
    Value value;
  };
  struct Variable {
    Value name;
  };
  struct Sequence {  // the items
    Type type;
  };
  struct Dict {};     // key, value, key, value, ...
  struct Attribute {  // the object
    Value name;
  };
  struct Item {};   // the object, the key
  struct Slice {};  // the object, start, stop, step
  struct Call {     // the function or subject, then the arguments, of which the last are named
    std::vector<std::string> argument_names;  // empty for a dict that `**` unpacks
  };
  struct Apply : Call {  // a filter or a test
    std::string name;
    Builtin function;  // null if it is not supported
  };
  struct Not {};   // the operand
  struct Binary {  // left, right
    BinaryOperator function;
  };
  struct Logical {  // left, right
    bool is_or;
  };
  struct Comparison {  // a chain such as a < b < c
    std::vector<Relation> relations;
  };
  struct Conditional {};  // the condition, the value if true, the value if false

  using Form = std::variant<Literal, Variable, Sequence, Dict, Attribute, Item, Slice, Call, Apply,
                            Not, Binary, Logical, Comparison, Conditional>;

  Form form;
  std::vector<Expression> operands;
  int height = 1;
};

// The variable through which the filters of a block see its output. No template can spell it.
inline constexpr std::string_view kBlockOutput = "the block's output";

struct Statement;
using Block = std::vector<Statement>;

// A target is a Variable, a Sequence of targets, or a namespace's Attribute.
struct Statement {
  struct Output {
    Expression value;
  };
  struct If {
    struct Branch {
      Expression condition;
      Block body;
    };
    std::vector<Branch> branches;
    Block otherwise;
  };
  struct For {
    Expression target;
    Expression iterable;
    std::unique_ptr<Expression> condition;
    Block body;
    Block otherwise;
  };
  struct Jump {
    bool is_break;
  };
  struct Set {
    Expression target;
    Expression value;
  };
  // A set, filter or generation block. Without a target, the value is written out.
  struct Capture {
    std::unique_ptr<Expression> target;
    Expression value;  // in terms of kBlockOutput
    Block body;
  };
  struct Macro {
    struct Input {
      std::string name;
      std::unique_ptr<Expression> fallback;
    };
    std::string name;
    std::vector<Input> inputs;
    Block body;
  };

  using Form = std::variant<Output, If, For, Jump, Set, Capture, Macro>;

  Form form;
  int line = 0;
};

}  // namespace conclave::text::jinja
