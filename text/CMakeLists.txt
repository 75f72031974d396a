conclave_library(text HEADERS product
  SOURCES
    detokenizer.cc engram_tokens.cc stop_filter.cc tokenizer.cc tokenizer_settings.cc
    bpe/added_tokens.cc bpe/byte_alphabet.cc bpe/declared_tokens.cc bpe/decoder.cc bpe/model.cc
    bpe/normalizer.cc bpe/pattern.cc bpe/post_processor.cc bpe/pre_tokenizer.cc bpe/regex_dialect.cc
    bpe/round_trip.cc bpe/special_tokens.cc bpe/tiktoken_file.cc bpe/tokenizer_file.cc
    bpe/vocabulary.cc
    chat/built_in_chat.cc chat/chat_template.cc chat/deepseek_conversation.cc
    chat/deepseek_prompt.cc chat/typescript_tools.cc
    jinja/access.cc jinja/arguments.cc jinja/budget.cc jinja/evaluator.cc jinja/expression_parser.cc
    jinja/filters.cc jinja/formatting.cc jinja/globals.cc jinja/lexer.cc jinja/loop.cc
    jinja/methods.cc jinja/operators.cc jinja/parser.cc jinja/printing.cc jinja/renderer.cc
    jinja/sequence_filters.cc jinja/strings.cc jinja/tests.cc jinja/value.cc
    parsers/call_object.cc parsers/call_syntax.cc parsers/call_writer.cc parsers/forced_call.cc
    parsers/gemma_values.cc parsers/harmony_reader.cc parsers/json_stream.cc parsers/lookahead.cc
    parsers/marker_reader.cc parsers/output_format.cc parsers/output_parser.cc
    parsers/reply_reader.cc parsers/tagged_arguments.cc parsers/tagged_value.cc parsers/tool_set.cc
  PUBLIC conclave_base
  PRIVATE absl::flat_hash_map absl::flat_hash_set absl::function_ref absl::strings PkgConfig::PCRE2
    PkgConfig::UTF8PROC)
