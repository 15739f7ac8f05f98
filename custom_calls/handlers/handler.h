// What every FFI handler shares. A handler checks its buffers and calls an algorithm.
#pragma once

#include <cstdint>

#include "algorithms/parallel.h"
#include "xla/ffi/api/ffi.h"

namespace specjax {

namespace ffi = xla::ffi;

using Ints = ffi::Buffer<ffi::S32>;
using Bools = ffi::Buffer<ffi::PRED>;
using Floats = ffi::Buffer<ffi::F32>;
template <typename Buffer>
using Out = ffi::Result<Buffer>;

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

// Exports `function` as the symbol `specjax_<name>`, which `ops/_native.py` looks up.
#define SPECJAX_HANDLER(name, function, binding)                                       \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* specjax_##name(     \
      XLA_FFI_CallFrame*);                                                             \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(specjax_##name, function, binding)
