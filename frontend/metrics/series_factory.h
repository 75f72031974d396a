// A Prometheus registry whose series all carry the labels that vLLM's do.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

namespace conclave::frontend {

// 1, 2, 5, 10, 20, 50, ... divided by `divisor`.
inline std::vector<double> Buckets(double divisor, int decades) {
  std::vector<double> bounds;
  double decade = 1;
  for (int index = 0; index < decades; ++index, decade *= 10) {
    for (const double step : {1, 2, 5}) bounds.push_back(step * decade / divisor);
  }
  return bounds;
}

inline double Seconds(std::chrono::nanoseconds duration) {
  return std::chrono::duration<double>(duration).count();
}

class SeriesFactory {
 public:
  // With no prefix, and none of those labels.
  SeriesFactory() = default;
  // Every name gets the prefix.
  SeriesFactory(std::string prefix, const std::string& model_name)
      : prefix_(std::move(prefix)), labels_{{"model_name", model_name}, {"engine", "0"}} {}

  prometheus::Family<prometheus::Counter>& Counters(const char* name, const char* help) {
    return Register(prometheus::BuildCounter(), name, help);
  }
  prometheus::Family<prometheus::Gauge>& Gauges(const char* name, const char* help) {
    return Register(prometheus::BuildGauge(), name, help);
  }
  prometheus::Family<prometheus::Histogram>& Histograms(const char* name, const char* help) {
    return Register(prometheus::BuildHistogram(), name, help);
  }
  prometheus::Histogram& OneHistogram(const char* name, const std::vector<double>& bounds,
                                      const char* help) {
    return Histograms(name, help).Add({}, bounds);
  }

  std::string Serialize() const {
    return prometheus::TextSerializer().Serialize(registry_.Collect());
  }

 private:
  template <typename Metric>
  prometheus::Family<Metric>& Register(prometheus::detail::Builder<Metric> builder,
                                       const char* name, const char* help) {
    return builder.Name(prefix_ + name).Help(help).Labels(labels_).Register(registry_);
  }

  prometheus::Registry registry_;
  std::string prefix_;
  prometheus::Labels labels_;
};

}  // namespace conclave::frontend
