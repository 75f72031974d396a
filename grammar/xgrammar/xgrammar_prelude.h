// Comes first in each file that includes XGrammar's own headers, so that all read them alike.
#pragma once

#include "grammar/xgrammar/xgrammar_hooks.h"

// These come before the change below, since their checks can be reached from destructors.
#include <support/dynamic_bitset.h>
#include <support/logging.h>
#include <support/recursion_guard.h>
#include <support/utils.h>

// The library cannot be interrupted, but it has a debug check in nearly every accessor. Those stay
// off, and each becomes a point at which the work can be stopped.
#undef XGRAMMAR_DCHECK
#define XGRAMMAR_DCHECK(condition) \
  for (::conclave::grammar::OnXGrammarProgress(); false;) XGRAMMAR_ICHECK(condition)

// The corrected copy, whose guard then keeps the original out.
#include <earley_parser.h>
#include <fsm.h>

namespace xgrammar {

// cmake/xgrammar.patch puts this in the place of MergeEquivalentStates.
FSMWithStartEnd MergedInOnePass(const FSMWithStartEnd& rule);

}  // namespace xgrammar
