#include "algorithms/tokens.h"

#include "algorithms/slots.h"
#include "handlers/requests.h"

namespace specjax {
namespace {

ffi::Error PendingTokens(ffi::ThreadPool pool, Ints tokens, Ints count, Out<Ints> pending) {
  const int64_t batch = extent(tokens, 0), width = extent(tokens, 1);
  SPECJAX_REQUIRE(have_shape({batch, width}, tokens) && have_shape({batch}, count, *pending));
  for_each_request(pool, batch, 1, [&](int64_t b) {
    const int64_t last = int64_t{count.typed_data()[b]} - 1;
    pending->typed_data()[b] = value_or_none(tokens.typed_data() + b * width, width, last);
  });
  return ffi::Error::Success();
}

ffi::Error ShiftTokens(ffi::ThreadPool pool, Ints tokens, Ints count, Ints last,
                       Out<Ints> shifted) {
  const int64_t batch = extent(tokens, 0), width = extent(tokens, 1);
  SPECJAX_REQUIRE(have_shape({batch, width}, tokens, *shifted) && have_shape({batch}, count, last));
  for_each_request(pool, batch, 8 + width / 4, [&](int64_t b) {
    const int32_t* from = tokens.typed_data() + b * width;
    int32_t* to = shifted->typed_data() + b * width;
    const int64_t length = count.typed_data()[b];
    std::copy_n(from, width, to);
    if (length <= width) shift_left(from, length, last.typed_data()[b], length - 1, to);
  });
  return ffi::Error::Success();
}

// Serial, so that where segments overlap the later one wins. It is two copies of the tokens.
ffi::Error Rotate(Ints tokens, Ints start, Ints count, Ints new_tokens, Ints at,
                  Out<Ints> shifted) {
  const int64_t batch = extent(start, 0), size = extent(tokens, 0);
  SPECJAX_REQUIRE(have_shape({size}, tokens, *shifted));
  SPECJAX_REQUIRE(have_shape({batch}, start, count, new_tokens, at));
  std::copy_n(tokens.typed_data(), size, shifted->typed_data());
  for (int64_t b = 0; b < batch; ++b) {
    const int64_t first = start.typed_data()[b], length = count.typed_data()[b];
    if (first < 0 || length <= 0 || first + length > size) continue;
    shift_left(tokens.typed_data() + first, length, new_tokens.typed_data()[b],
               at.typed_data()[b] - first, shifted->typed_data() + first);
  }
  return ffi::Error::Success();
}

}  // namespace

SPECJAX_HANDLER(pending_tokens, PendingTokens,
                threaded().Arg<Ints>().Arg<Ints>().Ret<Ints>());

SPECJAX_HANDLER(shift_tokens, ShiftTokens,
                threaded().Arg<Ints>().Arg<Ints>().Arg<Ints>().Ret<Ints>());

SPECJAX_HANDLER(sglang_rotate, Rotate,
                ffi::Ffi::Bind()
                    .Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Ret<Ints>());

}  // namespace specjax
