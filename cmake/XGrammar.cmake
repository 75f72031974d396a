# Finds XGrammar's sources, which no distribution packages, and makes the target xgrammar of them.
# scripts/lib/install.sh fetches them, and names the same version.

set(xgrammar_release xgrammar-0.2.8)
set(CONCLAVE_XGRAMMAR_DIR "" CACHE PATH
  "The unpacked ${xgrammar_release}.tar.gz, if it is not where scripts/build puts it")

if(CONCLAVE_XGRAMMAR_DIR)
  set(xgrammar_dir ${CONCLAVE_XGRAMMAR_DIR})
elseif(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
  set(xgrammar_dir $ENV{XDG_CACHE_HOME}/conclave/${xgrammar_release})
else()
  set(xgrammar_dir $ENV{HOME}/.cache/conclave/${xgrammar_release})
endif()
if(NOT EXISTS ${xgrammar_dir}/include/xgrammar/xgrammar.h)
  message(FATAL_ERROR "XGrammar's sources are not in ${xgrammar_dir}. Run scripts/build, or unpack "
    "${xgrammar_release}.tar.gz and name its folder with -DCONCLAVE_XGRAMMAR_DIR.")
endif()

# xgrammar_correct(FILE OLD NEW [OLD NEW]...) makes a copy of the file with those replacements, which
# is found before the original.
set(corrected ${PROJECT_BINARY_DIR}/xgrammar-corrected)
function(xgrammar_correct name)
  file(READ ${xgrammar_dir}/cpp/${name} text)
  math(EXPR last "${ARGC} - 2")
  foreach(old RANGE 1 ${last} 2)
    math(EXPR new "${old} + 1")
    string(FIND "${text}" "${ARGV${old}}" place)
    if(place EQUAL -1)
      message(FATAL_ERROR "${xgrammar_dir}/cpp/${name} is not that of ${xgrammar_release}")
    endif()
    string(REPLACE "${ARGV${old}}" "${ARGV${new}}" text "${text}")
  endforeach()
  file(WRITE ${corrected}/draft "${text}")
  file(COPY_FILE ${corrected}/draft ${corrected}/${name} ONLY_IF_DIFFERENT)
endfunction()

xgrammar_correct(grammar_functor.cc
  # XGrammar unrolls a repeat of a rule in a way that leaves nearly every token to be judged at each
  # step. This keeps the repeats that Rules::ExpectAfterCounted has prepared as they are.
  "return HandleRepetitionRange(cur_rule_name_, ref_rule_id, lower, upper);" [[
    if (upper != -1 && base_grammar_->GetRule(ref_rule_id).name.rfind("conclave_counted", 0) == 0) {
      return builder_->AddRepeat(ref_rule_id, lower, upper);
    }
    return HandleRepetitionRange(cur_rule_name_, ref_rule_id, lower, upper);]]
  # It merges states in a round for each byte that alternatives share, and not at all above 100,000.
  "result.MergeEquivalentStates()" "MergedInOnePass(result)")
# It has no limit on the size of its tables. This lets CompileByParsing count them as they are made.
xgrammar_correct(grammar_compiler.cc
  "class GrammarCompilerSub {" [[class GrammarCompilerSub {
   public:
    std::function<void(const AdaptiveTokenMask&)> on_mask = [](const AdaptiveTokenMask&) {};]]
  "grammar_matcher.GetAdaptiveTokenMask(is_root_rule);"
  "grammar_matcher.GetAdaptiveTokenMask(is_root_rule); on_mask(cur_adaptive_token_mask_cache);")
# For each rule that a match enters, it keeps a byte for every state of every rule. States are
# numbered across rules, so one such list serves all.
xgrammar_correct(earley_parser.h "fsm_state_flags_cache_[rule_id]" "fsm_state_flags_cache_[0]")
xgrammar_correct(earley_parser.cc "fsm_state_flags_cache_[rule_id]" "fsm_state_flags_cache_[0]"
  "fsm_state_flags_cache_(grammar->NumRules())" "fsm_state_flags_cache_(1)"
  # In a lookahead, it compares an ASCII character with only the last byte of a range's bounds.
  "static_cast<uint8_t>(sub_sequence[i])" "sub_sequence[i]"
  "static_cast<uint8_t>(sub_sequence[i + 1])" "sub_sequence[i + 1]")

add_library(xgrammar STATIC
  ${PROJECT_SOURCE_DIR}/grammar/tables/xgrammar_tables.cpp
  ${PROJECT_SOURCE_DIR}/grammar/xgrammar_unity.cpp)
# It calls back.
target_link_libraries(xgrammar INTERFACE $<LINK_ONLY:conclave_grammar>)
target_include_directories(xgrammar PRIVATE ${PROJECT_SOURCE_DIR} ${corrected})
target_include_directories(xgrammar SYSTEM
  PUBLIC ${xgrammar_dir}/include ${xgrammar_dir}/3rdparty/dlpack/include
  PRIVATE ${xgrammar_dir}/cpp ${xgrammar_dir}/3rdparty/picojson)
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_LOG_CUSTOMIZE=1)
target_compile_options(xgrammar PRIVATE -O1 -w)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17)

# picojson's licence is the comment that opens its header.
file(READ ${xgrammar_dir}/3rdparty/picojson/picojson.h picojson)
string(FIND "${picojson}" "#pragma once" licence_length)
string(SUBSTRING "${picojson}" 0 ${licence_length} picojson)
file(WRITE ${PROJECT_BINARY_DIR}/picojson.copyright "${picojson}")

set(notices share/doc/conclave/third-party)
install(FILES ${xgrammar_dir}/LICENSE ${xgrammar_dir}/NOTICE
  DESTINATION ${notices}/${xgrammar_release})
install(FILES ${xgrammar_dir}/3rdparty/dlpack/LICENSE
  DESTINATION ${notices}/${xgrammar_release} RENAME dlpack.copyright)
install(FILES ${PROJECT_BINARY_DIR}/picojson.copyright DESTINATION ${notices}/${xgrammar_release})
