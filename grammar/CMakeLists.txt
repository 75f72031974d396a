conclave_library(grammar HEADERS product
  SOURCES
    child_process.cc child_serving.cc compiler.cc constraint.cc conversion.cc cursor.cc
    structural_tags.cc token_rules.cc work_limit.cc
    schema/automaton.cc schema/contents.cc schema/denial.cc schema/document.cc schema/json_rules.cc
    schema/late_checks.cc schema/numeral_order.cc schema/numerals.cc schema/parameter_rules.cc
    schema/pattern_syntax.cc schema/patterns.cc schema/rules.cc schema/schema_grammar.cc
    schema/shape.cc schema/solver.cc schema/text_rules.cc
    tables/reach.cc tables/state_graph.cc tables/token_tree.cc
  PUBLIC conclave_base
  PRIVATE absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::strings conclave_proto
    conclave_text PkgConfig::UTF8PROC xgrammar)
