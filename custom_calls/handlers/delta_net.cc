// Handlers for a Gated DeltaNet layer. Both take the committed state in place; only a commit writes it.
#include "algorithms/delta_net.h"

#include <algorithm>
#include <vector>

#include "algorithms/kernels.h"
#include "handlers/handler.h"

namespace specjax {
namespace {

// The operands that both handlers begin with.
struct Operands {
  Floats old_window, old_memory, x, convolution, log_rate, step_bias;
  Ints start;
  Floats window, memory;

  ffi::Error describe(DeltaNet& d) const {
    SPECJAX_REQUIRE(old_window.untyped_data() == window.untyped_data());
    SPECJAX_REQUIRE(old_memory.untyped_data() == memory.untyped_data());
    const auto shape = memory.dimensions();
    SPECJAX_REQUIRE(shape.size() == 4 && window.dimensions().size() == 3);
    SPECJAX_REQUIRE(x.dimensions().size() == 3);
    d.batch = shape[0], d.heads = shape[1], d.key_dim = shape[2], d.value_dim = shape[3];
    d.nodes = x.dimensions()[1], d.width = window.dimensions()[1] + 1;
    d.channels = window.dimensions()[2], d.input_size = d.channels + d.heads * (d.value_dim + 2);
    SPECJAX_REQUIRE(d.key_dim > 0);
    d.key_heads = (d.channels - d.heads * d.value_dim) / (2 * d.key_dim);
    SPECJAX_REQUIRE(d.key_heads > 0 && d.heads % d.key_heads == 0);
    SPECJAX_REQUIRE(window.dimensions()[0] == d.batch && have_shape({d.batch}, start));
    SPECJAX_REQUIRE(have_shape({d.batch, d.nodes, d.input_size}, x));
    SPECJAX_REQUIRE(have_shape({d.channels, 1, d.width}, convolution));
    SPECJAX_REQUIRE(have_shape({d.heads}, log_rate, step_bias));
    d.x = x.typed_data(), d.convolution = convolution.typed_data(), d.start = start.typed_data();
    d.log_rate = log_rate.typed_data(), d.step_bias = step_bias.typed_data();
    d.window = window.typed_data(), d.memory = memory.typed_data();
    return ffi::Error::Success();
  }
};

bool is_below(int64_t index, int64_t size) { return index >= 0 && index < size; }

ffi::Error scan_tree(ffi::ThreadPool pool, Floats old_window, Floats old_memory, Floats x,
                     Floats convolution, Floats log_rate, Floats step_bias, Ints start, Floats norm,
                     Ints nodes, Ints sources, Ints targets, Out<Floats> window, Out<Floats> memory,
                     Out<Floats> out, int64_t places, float epsilon) {
  const Operands operands{old_window, old_memory, x,       convolution, log_rate,
                          step_bias,  start,      *window, *memory};
  DeltaNet d{};
  if (ffi::Error error = operands.describe(d); error.failure()) return error;
  SPECJAX_REQUIRE(have_shape({d.batch, d.nodes}, nodes, sources, targets));
  SPECJAX_REQUIRE(have_shape({d.batch, d.nodes, d.heads * d.value_dim}, *out));
  SPECJAX_REQUIRE(have_shape({d.value_dim}, norm) && places > 0);

  std::vector<Visit> visits(d.batch * d.nodes);
  std::vector<int32_t> counts(d.batch), holders;
  for (int64_t request = 0; request < d.batch; ++request) {
    holders.assign(places, -1);
    for (int32_t& i = counts[request]; i < d.nodes; ++i) {
      const int64_t at = request * d.nodes + i;
      const int32_t node = nodes.typed_data()[at], source = sources.typed_data()[at];
      const int32_t target = targets.typed_data()[at];
      if (!is_below(node, d.nodes) || !is_below(source, places)) break;
      visits[at] = {node, holders[source], is_below(target, places) ? target : -1};
      if (is_below(target, places)) holders[target] = i;
    }
  }
  d.visits = visits.data(), d.counts = counts.data(), d.most_visits = d.nodes, d.places = places;
  d.norm = norm.typed_data(), d.epsilon = epsilon, d.out = out->typed_data();
  if (d.out) kernels().delta_net(workers_of(pool), d);
  return ffi::Error::Success();
}

ffi::Error scan_path(ffi::ThreadPool pool, Floats old_window, Floats old_memory, Floats x,
                     Floats convolution, Floats log_rate, Floats step_bias, Ints start, Ints path,
                     Ints count, Out<Floats> window, Out<Floats> memory) {
  const Operands operands{old_window, old_memory, x,       convolution, log_rate,
                          step_bias,  start,      *window, *memory};
  DeltaNet d{};
  if (ffi::Error error = operands.describe(d); error.failure()) return error;
  d.most_visits = extent(path, 1);
  SPECJAX_REQUIRE(have_shape({d.batch, d.most_visits}, path) && have_shape({d.batch}, count));

  std::vector<Visit> visits(d.batch * d.most_visits);
  std::vector<int32_t> counts(d.batch);
  for (int64_t request = 0; request < d.batch; ++request) {
    const int64_t first = request * d.most_visits;
    int32_t& taken = counts[request];
    for (int64_t j = 0; j < std::min<int64_t>(count.typed_data()[request], d.most_visits); ++j) {
      const int32_t node = path.typed_data()[first + j];
      if (!is_below(node, d.nodes)) continue;
      visits[first + taken] = {node, taken - 1, -1};
      ++taken;
    }
  }
  d.visits = visits.data(), d.counts = counts.data();
  kernels().delta_net(workers_of(pool), d);
  return ffi::Error::Success();
}

auto with_operands() {
  return threaded().Arg<Floats>().Arg<Floats>().Arg<Floats>()
      .Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Ints>();
}

}  // namespace

SPECJAX_HANDLER(delta_net_tree, scan_tree,
                with_operands().Arg<Floats>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                    .Ret<Floats>().Ret<Floats>().Ret<Floats>()
                    .Attr<int64_t>("places").Attr<float>("epsilon"));

SPECJAX_HANDLER(delta_net_path, scan_path,
                with_operands().Arg<Ints>().Arg<Ints>().Ret<Floats>().Ret<Floats>());

}  // namespace specjax
