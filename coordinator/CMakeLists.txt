conclave_library(coordinator HEADERS product
  SOURCES
    coordinator.cc core.cc worker_service.cc
    cluster/cluster_metrics.cc cluster/group.cc cluster/keeper.cc cluster/membership.cc
    cluster/placement.cc cluster/roster.cc
  PUBLIC conclave_frontend conclave_model
  PRIVATE conclave_rpc prometheus-cpp::core spdlog::spdlog)
