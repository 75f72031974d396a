// A mixture of experts (MoE): a router, the routed experts, and perhaps shared ones.
#pragma once

#include <optional>
#include <vector>

#include "model/common/config.h"
#include "model/common/declarations.h"
#include "model/common/family.h"
#include "model/common/model_basics.h"

namespace conclave::model {

struct MoeSpec {
  int experts = 0;
  int experts_per_token = 0;
  int width = 0;
  int shared_width = 0;       // of all shared experts together; 0 if there are none
  bool gates_shared = false;  // their output is weighed by the sigmoid of a logit of its own
  RoutingRule routing;
  bool has_router_bias = false;
  bool routes_by_token = false;  // a table gives each token's experts, and the router their weights
  bool has_biases = false;       // on the router's logits, and on each expert's products
  // Gemma 4's: the shared expert is the layer's dense MLP. The router and the routed experts each
  // norm the residual for themselves, and both branches norm their outputs.
  bool is_beside_dense = false;

  // One for each layer, and empty for a dense one.
  static std::vector<std::optional<MoeSpec>> Read(const Family& family, const Config& config,
                                                  int layers, const ModelBasics& model);
  void Declare(const ModelBasics& model, TensorList& list) const;
};

}  // namespace conclave::model
