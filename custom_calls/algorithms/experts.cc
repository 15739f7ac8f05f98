#include "algorithms/experts.h"

#include <algorithm>
#include <cmath>
#include <memory>
#include <numeric>
#include <vector>

namespace specjax {
namespace {

// With so many experts for each thread, threads take whole experts and never wait for one another.
// With fewer, that would leave some idle, so they share each matmul.
constexpr int64_t kExpertsPerThread = 4;

// One of a token's `top_k` experts.
struct Choice {
  int64_t expert;  // among those that are held; -1 for another
  float weight;
  int64_t place;  // the token's row in the buffers, where an expert's tokens lie together
};

// [row_count][top_k], each token's likeliest first. A NaN logit makes all its token's weights NaN.
std::vector<Choice> route(const Experts& a) {
  std::vector<Choice> choices;
  choices.reserve(a.row_count * a.top_k);
  std::vector<float> best(a.top_k);
  std::vector<int32_t> ids(a.top_k);
  for (int64_t row = 0; row < a.row_count; ++row) {
    const float* logits = a.logits + a.rows[row] * a.experts;
    kernels().top_k(logits, a.experts, a.top_k, best.data(), ids.data());
    float all = 0, chosen = 0;
    for (int64_t i = 0; i < a.experts; ++i) all += std::exp(logits[i] - best[0]);
    for (const float logit : best) chosen += std::exp(logit - best[0]);
    const float total = a.normalize && !std::isnan(all) ? chosen : all;
    for (int64_t i = 0; i < a.top_k; ++i) {
      const int64_t expert = ids[i] - a.first_held;
      const float weight = a.scale * std::exp(best[i] - best[0]) / total;
      choices.push_back({expert >= 0 && expert < a.held ? expert : -1, weight, 0});
    }
  }
  return choices;
}

// Gives each choice its place. Returns where each expert's places begin, and where the last's end.
std::vector<int64_t> group_by_expert(std::vector<Choice>& choices, int64_t held) {
  std::vector<int64_t> starts(held + 1);
  for (Choice& choice : choices) {
    if (choice.expert >= 0) choice.place = starts[choice.expert + 1]++;
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (Choice& choice : choices) {
    if (choice.expert >= 0) choice.place += starts[choice.expert];
  }
  return starts;
}

}  // namespace

void run_experts(const Workers& workers, const Experts& a) {
  std::vector<Choice> choices = route(a);
  const std::vector<int64_t> starts = group_by_expert(choices, a.held);
  const int64_t places = starts.back();
  std::vector<int32_t> every_place(places), used;
  std::iota(every_place.begin(), every_place.end(), 0);
  for (int64_t expert = 0; expert < a.held; ++expert) {
    if (starts[expert + 1] > starts[expert]) used.push_back(expert);
  }
  // `states` holds the experts' inputs, and then their outputs.
  const std::unique_ptr<float[]> states(new float[places * a.hidden]), inner(new float[places * a.width]);
  const auto for_each_choice = [&](int64_t row, const auto& use) {
    for (int64_t i = row * a.top_k; i < (row + 1) * a.top_k; ++i) {
      if (choices[i].expert >= 0) use(choices[i].weight, states.get() + choices[i].place * a.hidden);
    }
  };

  parallel_for(workers, a.row_count, places * a.hidden / 8, [&](int64_t row) {
    const float* x = a.x + a.rows[row] * a.hidden;
    for_each_choice(row, [&](float, float* state) { std::copy_n(x, a.hidden, state); });
  });

  const Workers alone{1, nullptr, nullptr};
  const int64_t count = used.size();
  const bool whole_experts = count >= kExpertsPerThread * workers.count;
  parallel_for(whole_experts ? workers : alone, count, places * a.hidden * a.width / 8, [&](int64_t i) {
    const int64_t expert = used[i], tokens = starts[expert + 1] - starts[expert];
    const int32_t* rows = every_place.data() + starts[expert];
    const Workers& sharing = whole_experts ? alone : workers;
    const Weights gate_up = a.gate_up[expert], down = a.down[expert];
    gate_up.linear(sharing, {states.get(), gate_up.matrix, a.norm, nullptr, nullptr, inner.get(), rows,
                             tokens, a.hidden, a.width, a.epsilon, true, a.gelu});
    down.linear(sharing, {inner.get(), down.matrix, nullptr, nullptr, nullptr, states.get(), rows,
                          tokens, a.width, a.hidden, a.epsilon, false, false});
  });

  // A token sums its experts in the order of its own ranking, whatever the other tokens chose.
  parallel_for(workers, a.row_count, places * a.hidden / 4, [&](int64_t row) {
    float* out = a.out + a.rows[row] * a.hidden;
    std::copy_n(a.residual + a.rows[row] * a.hidden, a.hidden, out);
    for_each_choice(row, [&](float weight, const float* state) {
      for (int64_t i = 0; i < a.hidden; ++i) out[i] += weight * state[i];
    });
  });
}

}  // namespace specjax
