// Handlers for a decoder's matmuls and attention. An empty operand means "leave that step out".
#include <cstring>
#include <vector>

#include "algorithms/kernels.h"
#include "algorithms/squeeze.h"
#include "handlers/handler.h"

namespace specjax {
namespace {

const float* or_null(const Floats& buffer) {
  return buffer.element_count() ? buffer.typed_data() : nullptr;
}

bool empty_or(const Floats& buffer, int64_t size) {
  return buffer.element_count() == 0 || static_cast<int64_t>(buffer.element_count()) == size;
}

ffi::Error linear(ffi::ThreadPool pool, Floats x, ffi::AnyBuffer weights, Bools live, Floats norm,
                  Floats bias, Floats residual, Out<Floats> out, float epsilon, bool gated,
                  bool zero_rest) {
  const bool has_header = weights.element_type() == ffi::U8;
  const bool bf16 = has_header || weights.element_type() == ffi::BF16;
  const auto packed = weights.dimensions();
  SPECJAX_REQUIRE(bf16 || weights.element_type() == ffi::F32);
  SPECJAX_REQUIRE(x.dimensions().size() == 2 && out->dimensions().size() == 2);
  const int64_t rows = x.dimensions()[0], inputs = x.dimensions()[1], outputs = out->dimensions()[1];
  const int64_t steps = bf16 ? (inputs + 1) / 2 : inputs;
  SPECJAX_REQUIRE(inputs > 0 && packed.size() == (has_header ? 3 : 4));
  const auto* stored = static_cast<const uint8_t*>(weights.untyped_data());
  bool squeezed = false;
  if (has_header) {
    SPECJAX_REQUIRE(packed[0] > 0 && packed[1] * kGroupSteps == steps && packed[2] == kRoomBytes);
    squeezed = stored[0];
    stored += kHeaderBytes;
  } else {
    SPECJAX_REQUIRE(packed[1] == steps && packed[2] == kPanel && packed[3] == (bf16 ? 2 : 1));
  }
  SPECJAX_REQUIRE(outputs <= packed[0] * (gated ? kPanel / 2 : kPanel));
  SPECJAX_REQUIRE(out->dimensions()[0] == rows && static_cast<int64_t>(live.element_count()) == rows);
  SPECJAX_REQUIRE(empty_or(norm, inputs) && empty_or(bias, packed[0] * kPanel));
  SPECJAX_REQUIRE(empty_or(residual, rows * outputs));

  std::vector<int32_t> wanted;
  wanted.reserve(rows);
  for (int64_t row = 0; row < rows; ++row) {
    if (live.typed_data()[row]) wanted.push_back(row);
  }
  if (zero_rest) {
    parallel_for(workers_of(pool), rows, (rows - wanted.size()) * outputs / 8, [&](int64_t row) {
      if (live.typed_data()[row]) return;
      std::memset(out->typed_data() + row * outputs, 0, outputs * sizeof(float));
    });
  }
  kernels().linear(workers_of(pool),
                   {x.typed_data(), stored, or_null(norm), or_null(bias),
                    or_null(residual), out->typed_data(), wanted.data(),
                    static_cast<int64_t>(wanted.size()), inputs, outputs, packed[0], steps,
                    epsilon, bf16, squeezed, gated});
  return ffi::Error::Success();
}

ffi::Error attention(ffi::ThreadPool pool, ffi::AnyBuffer old_cache, Floats qkv, Floats cos,
                     Floats sin, Floats query_norm, Floats key_norm, Ints start, Bools valid,
                     Bools visible, Ints layer, Out<ffi::AnyBuffer> cache, Out<Floats> out,
                     float epsilon) {
  const bool bf16 = cache->element_type() == ffi::BF16;
  const auto shape = cache->dimensions();
  SPECJAX_REQUIRE(bf16 || cache->element_type() == ffi::F32);
  SPECJAX_REQUIRE(old_cache.untyped_data() == cache->untyped_data());
  SPECJAX_REQUIRE(shape.size() == 6 && shape[2] == 2 && out->dimensions().size() == 4);
  const int64_t batch = shape[0], layers = shape[1], kv_heads = shape[3], slots = shape[4];
  const int64_t dim = shape[5], nodes = out->dimensions()[1], heads = out->dimensions()[2];
  const auto holds = [](const auto& buffer, int64_t size) {
    return static_cast<int64_t>(buffer.element_count()) == size;
  };
  SPECJAX_REQUIRE(dim % 2 == 0 && kv_heads > 0 && heads % kv_heads == 0);
  SPECJAX_REQUIRE(holds(*out, batch * nodes * heads * dim));
  SPECJAX_REQUIRE(holds(qkv, batch * nodes * (heads + 2 * kv_heads) * dim));
  SPECJAX_REQUIRE(holds(cos, batch * nodes * dim / 2) && holds(sin, batch * nodes * dim / 2));
  SPECJAX_REQUIRE(empty_or(query_norm, dim) && empty_or(key_norm, dim));
  SPECJAX_REQUIRE(holds(start, batch) && holds(valid, batch * nodes));
  SPECJAX_REQUIRE(holds(visible, batch * nodes * nodes));
  SPECJAX_REQUIRE(holds(layer, 1) && *layer.typed_data() >= 0 && *layer.typed_data() < layers);

  std::vector<int32_t> rows;
  rows.reserve(batch * nodes);
  for (int64_t row = 0; row < batch * nodes; ++row) {
    if (!valid.typed_data()[row]) continue;
    const int64_t first_slot = start.typed_data()[row / nodes];
    if (first_slot >= 0 && first_slot + nodes <= slots) {
      rows.push_back(row);
    } else {
      std::fill_n(out->typed_data() + row * heads * dim, heads * dim, __builtin_nanf(""));
    }
  }
  kernels().attention(workers_of(pool),
                      {qkv.typed_data(), cos.typed_data(), sin.typed_data(), or_null(query_norm),
                       or_null(key_norm), start.typed_data(), visible.typed_data(),
                       cache->untyped_data(), out->typed_data(), rows.data(),
                       static_cast<int64_t>(rows.size()), batch, nodes, heads, kv_heads, dim, layers,
                       *layer.typed_data(), slots, epsilon, bf16});
  return ffi::Error::Success();
}

}  // namespace

SPECJAX_HANDLER(linear, linear,
                ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
                    .Arg<Floats>().Arg<ffi::AnyBuffer>().Arg<Bools>()
                    .Arg<Floats>().Arg<Floats>().Arg<Floats>().Ret<Floats>()
                    .Attr<float>("epsilon").Attr<bool>("gated").Attr<bool>("zero_rest"));

SPECJAX_HANDLER(attention, attention,
                ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
                    .Arg<ffi::AnyBuffer>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                    .Arg<Floats>().Arg<Floats>().Arg<Ints>().Arg<Bools>().Arg<Bools>().Arg<Ints>()
                    .Ret<ffi::AnyBuffer>().Ret<Floats>().Attr<float>("epsilon"));

}  // namespace specjax
