#include "coordinator/core.h"

#include "frontend/api/random.h"
#include "frontend/requests/vocabulary.h"

namespace conclave::coordinator {

Core::Core(const CoordinatorOptions& options, const frontend::ServedModel& model,
           net::EventLoop& loop)
    : membership_(model.description, options.engine, options.deadlines, options.rank_count,
                  frontend::RandomBits(),
                  frontend::GrammarVocabulary(*model.tokenizer, model.vocabulary_size(),
                                              model.marker_tokens)),
      front_end_(options.front_end, options.engine, model, membership_, *this, loop),
      metrics_(options.front_end.model_names.front(), model.description, options.rank_count,
               options.engine.expert_parallel_size(), front_end_.requests().metrics(),
               /*hides_routing=*/!options.front_end.api_keys.empty()),
      keeper_(options, model.description.max_positions, membership_, front_end_.requests(),
              metrics_) {}

}  // namespace conclave::coordinator
