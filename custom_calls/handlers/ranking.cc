// Handlers that rank tokens. Rows of logits that are not live are never read.
#include <algorithm>
#include <limits>

#include "algorithms/kernels.h"
#include "handlers/handler.h"

namespace specjax {
namespace {

int64_t work_of(const Bools& live, int64_t size) {
  return std::count(live.typed_data(), live.typed_data() + live.element_count(), true) * size / 4;
}

ffi::Error argmax(ffi::ThreadPool pool, Floats logits, Bools live, Out<Ints> best) {
  const int64_t rows = extent(logits, 0), size = extent(logits, 1);
  SPECJAX_REQUIRE(size > 0 && have_shape({rows, size}, logits) && have_shape({rows}, live, *best));
  parallel_for(workers_of(pool), rows, work_of(live, size), [&](int64_t row) {
    best->typed_data()[row] =
        live.typed_data()[row] ? kernels().argmax(logits.typed_data() + row * size, size) : -1;
  });
  return ffi::Error::Success();
}

ffi::Error top_k(ffi::ThreadPool pool, Floats logits, Bools live, Out<Floats> values,
                 Out<Ints> indices) {
  const int64_t rows = extent(logits, 0), size = extent(logits, 1), k = extent(*values, 1);
  SPECJAX_REQUIRE(have_shape({rows, size}, logits) && have_shape({rows}, live));
  SPECJAX_REQUIRE(k > 0 && k <= size && have_shape({rows, k}, *values, *indices));
  parallel_for(workers_of(pool), rows, work_of(live, size), [&](int64_t row) {
    float* row_values = values->typed_data() + row * k;
    int32_t* row_indices = indices->typed_data() + row * k;
    if (live.typed_data()[row]) {
      kernels().top_k(logits.typed_data() + row * size, size, k, row_values, row_indices);
    } else {
      std::fill_n(row_values, k, -std::numeric_limits<float>::infinity());
      std::fill_n(row_indices, k, -1);
    }
  });
  return ffi::Error::Success();
}

}  // namespace

SPECJAX_HANDLER(argmax, argmax,
                threaded().Arg<Floats>().Arg<Bools>().Ret<Ints>());

SPECJAX_HANDLER(top_k, top_k,
                threaded().Arg<Floats>().Arg<Bools>().Ret<Floats>().Ret<Ints>());

}  // namespace specjax
