// Handlers for a decoder's matmuls, experts and attention.
// An empty operand means "leave that step out".
#include <algorithm>
#include <cstring>
#include <string_view>
#include <vector>

#include "algorithms/experts.h"
#include "algorithms/kernels.h"
#include "algorithms/weights.h"
#include "handlers/handler.h"

namespace specjax {
namespace {

const float* or_null(const Floats& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

template <typename Buffer>
bool holds(const Buffer& buffer, int64_t size) {
  return static_cast<int64_t>(buffer.element_count()) == size;
}

template <typename Buffer>
bool empty_or(const Buffer& buffer, int64_t size) {
  return holds(buffer, 0) || holds(buffer, size);
}

// The buffer's axes from `axis` on.
Matrix matrix_of(const ffi::AnyBuffer& buffer, size_t axis = 0) {
  const ffi::DataType type = buffer.element_type();
  return {buffer.untyped_data(),
          type == ffi::U8     ? ElementType::kU8
          : type == ffi::BF16 ? ElementType::kBf16
          : type == ffi::F32  ? ElementType::kF32
                              : ElementType::kOther,
          static_cast<int64_t>(buffer.dimensions().size() - axis),
          {extent(buffer, axis), extent(buffer, axis + 1), extent(buffer, axis + 2), extent(buffer, axis + 3)}};
}

std::vector<int32_t> live_rows(const Bools& live) {
  std::vector<int32_t> rows;
  rows.reserve(live.element_count());
  for (size_t row = 0; row < live.element_count(); ++row) {
    if (live.typed_data()[row]) rows.push_back(row);
  }
  return rows;
}

ffi::Error linear(ffi::ThreadPool pool, Floats x, ffi::AnyBuffer buffer, Bools live, Floats norm,
                  Floats bias, Floats residual, Out<Floats> out, std::string_view format_name,
                  float epsilon, bool gated, bool gelu, bool zero_rest) {
  const Weights weights(format_name, matrix_of(buffer));
  SPECJAX_REQUIRE(x.dimensions().size() == 2 && out->dimensions().size() == 2);
  const int64_t rows = x.dimensions()[0], inputs = x.dimensions()[1], outputs = out->dimensions()[1];
  SPECJAX_REQUIRE(inputs > 0 && weights.matches(inputs, gated) && weights.gives(outputs, gated));
  SPECJAX_REQUIRE(out->dimensions()[0] == rows && holds(live, rows));
  SPECJAX_REQUIRE(empty_or(norm, inputs) && empty_or(bias, weights.columns()));
  SPECJAX_REQUIRE(empty_or(residual, rows * outputs));

  const std::vector<int32_t> wanted = live_rows(live);
  if (zero_rest) {
    parallel_for(workers_of(pool), rows, (rows - wanted.size()) * outputs / 8, [&](int64_t row) {
      if (live.typed_data()[row]) return;
      std::memset(out->typed_data() + row * outputs, 0, outputs * sizeof(float));
    });
  }
  weights.linear(workers_of(pool),
                 {x.typed_data(), weights.matrix, or_null(norm), or_null(bias), or_null(residual),
                  out->typed_data(), wanted.data(), static_cast<int64_t>(wanted.size()), inputs,
                  outputs, epsilon, gated, gelu});
  return ffi::Error::Success();
}

ffi::Error experts(ffi::ThreadPool pool, Floats x, Floats norm, Floats logits, Floats residual,
                   Bools live, ffi::AnyBuffer gate_up, ffi::AnyBuffer down, Ints first_held,
                   Out<Floats> out, std::string_view gate_up_format, std::string_view down_format,
                   int64_t width, int64_t top_k, float epsilon, float scale, bool normalize, bool gelu) {
  const int64_t rows = extent(x, 0), hidden = extent(x, 1), count = extent(logits, 1);
  const int64_t held = extent(gate_up, 0);
  SPECJAX_REQUIRE(have_shape({rows, hidden}, x, residual, *out) && have_shape({rows, count}, logits));
  SPECJAX_REQUIRE(holds(live, rows) && holds(norm, hidden) && holds(first_held, 1));
  SPECJAX_REQUIRE(hidden > 0 && width > 0 && top_k > 0 && top_k <= count);
  SPECJAX_REQUIRE(held > 0 && extent(down, 0) == held);
  const auto matrices = [&](std::string_view format, const ffi::AnyBuffer& buffer) {
    return ExpertMatrices{format, matrix_of(buffer, 1), static_cast<int64_t>(buffer.size_bytes()) / held};
  };
  const ExpertMatrices up = matrices(gate_up_format, gate_up), back = matrices(down_format, down);
  SPECJAX_REQUIRE(up[0].matches(hidden, true) && up[0].gives(width, true));
  SPECJAX_REQUIRE(back[0].matches(width, false) && back[0].gives(hidden, false));

  const std::vector<int32_t> wanted = live_rows(live);
  run_experts(workers_of(pool),
              {x.typed_data(), norm.typed_data(), logits.typed_data(), residual.typed_data(),
               out->typed_data(), up, back, wanted.data(), static_cast<int64_t>(wanted.size()), hidden,
               width, count, top_k, *first_held.typed_data(), held, epsilon, scale, normalize, gelu});
  return ffi::Error::Success();
}

ffi::Error embed(ffi::AnyBuffer buffer, Ints tokens, Out<Floats> out, std::string_view format_name) {
  const Weights weights(format_name, matrix_of(buffer));
  const int64_t count = extent(tokens, 0), inputs = extent(*out, 1);
  SPECJAX_REQUIRE(inputs > 0 && weights.matches(inputs, false));
  SPECJAX_REQUIRE(weights.reads_columns() && weights.columns() > 0);
  SPECJAX_REQUIRE(have_shape({count}, tokens) && have_shape({count, inputs}, *out));
  const int32_t* token = tokens.typed_data();
  for (int64_t i = 0; i < count; ++i) {
    float* into = out->typed_data() + i * inputs;
    if (i > 0 && token[i] == token[i - 1]) {  // padding repeats one token, and a copy is cheaper
      std::copy_n(into - inputs, inputs, into);
    } else {
      weights.read_column(std::clamp<int64_t>(token[i], 0, weights.columns() - 1), into);
    }
  }
  return ffi::Error::Success();
}

ffi::Error add_normed(ffi::ThreadPool pool, Floats residual, Floats x, Floats norm, Out<Floats> out,
                      float epsilon) {
  const int64_t size = norm.element_count(), total = out->element_count();
  SPECJAX_REQUIRE(size > 0 && total % size == 0 && holds(x, total) && holds(residual, total));
  parallel_for(workers_of(pool), total / size, total / 4, [&](int64_t token) {
    kernels().add_normed(residual.typed_data() + token * size, x.typed_data() + token * size,
                         norm.typed_data(), epsilon, size, out->typed_data() + token * size);
  });
  return ffi::Error::Success();
}

ffi::Error attention(ffi::ThreadPool pool, ffi::AnyBuffer old_cache, Floats qkv, Floats cos,
                     Floats sin, Floats query_norm, Floats key_norm, Ints start, Bools valid,
                     Bools visible, Ints layer, Ints first, Ints table, Out<ffi::AnyBuffer> cache,
                     Out<Floats> out, int64_t page_size, float epsilon, float scale) {
  const bool bf16 = cache->element_type() == ffi::BF16, int8 = cache->element_type() == ffi::S8;
  const CacheType type = int8 ? CacheType::kInt8 : bf16 ? CacheType::kBf16 : CacheType::kF32;
  const auto shape = cache->dimensions();
  SPECJAX_REQUIRE(bf16 || int8 || cache->element_type() == ffi::F32);
  SPECJAX_REQUIRE(old_cache.untyped_data() == cache->untyped_data());
  SPECJAX_REQUIRE(shape.size() == 6 && shape[2] == 2 && out->dimensions().size() == 4);
  const int64_t layers = shape[1], kv_heads = shape[3], slots = shape[4], entry_size = shape[5];
  const int64_t batch = out->dimensions()[0], nodes = out->dimensions()[1];
  const int64_t heads = out->dimensions()[2], dim = int8 ? entry_size - 4 : entry_size;
  const bool paged = page_size > 0;
  SPECJAX_REQUIRE(shape[0] == (paged ? 1 : batch) && page_size <= slots);
  SPECJAX_REQUIRE(!paged || (table.dimensions().size() == 2 && table.dimensions()[0] == batch));
  const int64_t width = paged ? table.dimensions()[1] : 1;
  if (!paged) page_size = slots;
  SPECJAX_REQUIRE(dim > 0 && dim % 2 == 0 && kv_heads > 0 && heads % kv_heads == 0);
  SPECJAX_REQUIRE(holds(*out, batch * nodes * heads * dim));
  SPECJAX_REQUIRE(holds(qkv, batch * nodes * (heads + 2 * kv_heads) * dim));
  SPECJAX_REQUIRE(holds(cos, batch * nodes * dim / 2) && holds(sin, batch * nodes * dim / 2));
  SPECJAX_REQUIRE(empty_or(query_norm, dim) && empty_or(key_norm, dim));
  SPECJAX_REQUIRE(holds(start, batch) && holds(valid, batch * nodes));
  SPECJAX_REQUIRE(holds(visible, batch * nodes * nodes) && empty_or(first, batch * nodes));
  SPECJAX_REQUIRE(holds(layer, 1) && *layer.typed_data() >= 0 && *layer.typed_data() < layers);

  std::vector<int32_t> tokens, firsts(batch * nodes);
  tokens.reserve(batch * nodes);
  for (int64_t request = 0; request < batch; ++request) {
    const int32_t committed = start.typed_data()[request];
    const int64_t begin = request * nodes, end = begin + nodes;
    int64_t oldest = committed;
    for (int64_t token = begin; token < end && committed >= 0; ++token) {
      if (!holds(first, 0)) firsts[token] = std::clamp(first.typed_data()[token], 0, committed);
      oldest = std::min<int64_t>(oldest, firsts[token]);
    }
    const bool fits = committed >= 0 && committed + nodes - oldest <= width * page_size;
    for (int64_t token = begin; token < end; ++token) {
      if (!valid.typed_data()[token]) continue;
      if (fits) {
        tokens.push_back(token);
      } else {
        std::fill_n(out->typed_data() + token * heads * dim, heads * dim, __builtin_nanf(""));
      }
    }
  }
  kernels().attention(workers_of(pool),
                      {qkv.typed_data(), cos.typed_data(), sin.typed_data(), or_null(query_norm),
                       or_null(key_norm), start.typed_data(), visible.typed_data(), firsts.data(),
                       paged ? table.typed_data() : nullptr, cache->untyped_data(),
                       out->typed_data(), tokens.data(), static_cast<int64_t>(tokens.size()), batch,
                       nodes, heads, kv_heads, dim, layers, *layer.typed_data(), slots, width,
                       page_size, entry_size, epsilon, scale, type});
  return ffi::Error::Success();
}

}  // namespace

SPECJAX_HANDLER(linear, linear,
                threaded().Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Bools>()
                    .Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>()
                    .Attr<std::string_view>("format").Attr<float>("epsilon").Attr<bool>("gated")
                    .Attr<bool>("gelu").Attr<bool>("zero_rest"));

SPECJAX_HANDLER(experts, experts,
                threaded().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Bools>()
                    .Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<Ints>().Ret<Floats>()
                    .Attr<std::string_view>("gate_up_format").Attr<std::string_view>("down_format")
                    .Attr<int64_t>("width").Attr<int64_t>("top_k").Attr<float>("epsilon")
                    .Attr<float>("scale").Attr<bool>("normalize").Attr<bool>("gelu"));

SPECJAX_HANDLER(embed, embed,
                ffi::Ffi::Bind().Arg<ffi::AnyBuffer>().Arg<Ints>().Ret<Floats>()
                    .Attr<std::string_view>("format"));

SPECJAX_HANDLER(add_normed, add_normed,
                threaded()
                    .Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>().Attr<float>("epsilon"));

SPECJAX_HANDLER(attention, attention,
                threaded().Arg<ffi::AnyBuffer>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                    .Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Bools>().Arg<Bools>().Arg<Ints>()
                    .Arg<Ints>().Arg<Ints>().Ret<ffi::AnyBuffer>().Ret<Floats>()
                    .Attr<int64_t>("page_size").Attr<float>("epsilon").Attr<float>("scale"));

}  // namespace specjax
