// What every FFI handler shares. A handler checks its buffers and calls an algorithm.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "algorithms/parallel.h"
#include "xla/ffi/api/ffi.h"

namespace specjax {

namespace ffi = xla::ffi;

using Ints = ffi::Buffer<ffi::S32>;
using Bools = ffi::Buffer<ffi::PRED>;
using Floats = ffi::Buffer<ffi::F32>;
template <typename Buffer>
using Out = ffi::Result<Buffer>;

// The size of an axis, or -1 if there is no such axis, which no shape then matches.
template <typename Buffer>
int64_t extent(const Buffer& buffer, size_t axis) {
  return axis < buffer.dimensions().size() ? buffer.dimensions()[axis] : -1;
}

template <typename... Buffers>
bool have_shape(std::initializer_list<int64_t> shape, const Buffers&... buffers) {
  const auto matches = [&](auto actual) {
    return std::equal(shape.begin(), shape.end(), actual.begin(), actual.end());
  };
  return (matches(buffers.dimensions()) && ...);
}

template <typename Buffer>
bool updated_in_place(const Buffer& argument, const Buffer& result) {
  return argument.untyped_data() == result.untyped_data() || result.element_count() == 0;
}

// The start of the binding of a handler whose first parameter is the thread pool.
inline auto threaded() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

// XLA's intra-op pool, in the form that the algorithms take.
inline Workers workers_of(ffi::ThreadPool& pool) {
  return {static_cast<int>(pool.num_threads()), &pool, [](void* context, Task task) {
            static_cast<ffi::ThreadPool*>(context)->Schedule(std::move(task));
          }};
}

}  // namespace specjax

// Python checks arguments for users; this guards memory against a caller that did not.
#define SPECJAX_REQUIRE(condition) \
  if (!(condition)) return xla::ffi::Error::InvalidArgument("specjax expected " #condition)

// Exports `function` as the symbol `specjax_<name>`, which `_backends/native.py` looks up.
#define SPECJAX_HANDLER(name, function, binding)                                       \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* specjax_##name(     \
      XLA_FFI_CallFrame*);                                                             \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_##name, function, binding)
