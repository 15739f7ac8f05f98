// Handlers for Recycle's tables, which are [1 or B, entries, words]: shared, or one for each request.
#include "algorithms/recycle.h"

#include "handlers/handler.h"

namespace specjax {
namespace {

using Words = ffi::Buffer<ffi::U32>;

bool fits_tables(const Ints& tables, const Words& keys, const Ints& slots) {
  const int64_t batch = extent(keys, 0), entries = extent(tables, 1);
  const int64_t words = sizeof(Entry) / sizeof(int32_t);
  const auto within = [&](int32_t slot) { return 0 <= slot && slot < entries; };
  return (have_shape({1, entries, words}, tables) || have_shape({batch, entries, words}, tables)) &&
         have_shape({batch, extent(keys, 1), extent(keys, 2)}, keys, slots) &&
         std::all_of(slots.typed_data(), slots.typed_data() + slots.element_count(), within);
}

Entry* table_of(const Ints& tables, int64_t request) {
  const int64_t row = extent(tables, 0) > 1 ? request : 0;
  return reinterpret_cast<Entry*>(tables.typed_data()) + row * extent(tables, 1);
}

ffi::Error UpdateSuccessors(Ints before, Words keys, Ints slots, Ints priority, Ints followed,
                            Ints predicted, Floats probs, Bools recycled, Floats rates,
                            Out<Ints> tables) {
  SPECJAX_REQUIRE(updated_in_place(before, *tables) && fits_tables(*tables, keys, slots));
  const int64_t batch = extent(keys, 0), nodes = extent(keys, 1), sources = extent(keys, 2);
  SPECJAX_REQUIRE(have_shape({batch, nodes}, priority, followed));
  SPECJAX_REQUIRE(have_shape({batch, nodes, kSuccessors}, predicted, probs));
  SPECJAX_REQUIRE(have_shape({sources}, recycled, rates));
  for (int64_t b = 0; b < batch; ++b) {
    const int64_t first = b * nodes;
    update_successors(table_of(*tables, b),
                      {nodes, sources, keys.typed_data() + first * sources,
                       slots.typed_data() + first * sources, priority.typed_data() + first,
                       followed.typed_data() + first, predicted.typed_data() + first * kSuccessors,
                       probs.typed_data() + first * kSuccessors, recycled.typed_data(),
                       rates.typed_data()});
  }
  return ffi::Error::Success();
}

ffi::Error LikeliestSuccessors(Ints tables, Words keys, Ints slots, Bools live, Ints windows,
                               Words noise, Floats temperature, Floats token, Floats context,
                               Floats bias, Floats out, Out<Ints> tokens, Out<Floats> chances) {
  SPECJAX_REQUIRE(fits_tables(tables, keys, slots));
  const int64_t batch = extent(keys, 0), width = extent(keys, 1), sources = extent(keys, 2);
  const int64_t units = extent(bias, 0), count = extent(*tokens, 2);
  SPECJAX_REQUIRE(sources <= kMostSources && units <= kMostUnits && have_shape({units}, bias));
  SPECJAX_REQUIRE(have_shape({sources + 3, units}, token) && have_shape({units - 1}, out));
  SPECJAX_REQUIRE(have_shape({3 * sources + 1, units}, context) && have_shape({batch}, temperature));
  SPECJAX_REQUIRE(have_shape({batch, width}, live) && have_shape({batch, width, kWindow}, windows));
  SPECJAX_REQUIRE(have_shape({batch, width, 2}, noise));
  SPECJAX_REQUIRE(have_shape({batch, width, count}, *tokens, *chances));
  const Network network{sources, units, token.typed_data(), context.typed_data(),
                        bias.typed_data(), out.typed_data()};
  std::fill_n(tokens->typed_data(), tokens->element_count(), -1);
  std::fill_n(chances->typed_data(), chances->element_count(), 0.0f);
  for (int64_t i = 0; i < batch * width; ++i) {
    if (!live.typed_data()[i]) continue;
    const DraftContext own{keys.typed_data() + i * sources, slots.typed_data() + i * sources,
                           windows.typed_data() + i * kWindow, noise.typed_data() + i * 2,
                           temperature.typed_data()[i / width]};
    likeliest_successors(table_of(tables, i / width), network, own, count,
                         tokens->typed_data() + i * count, chances->typed_data() + i * count);
  }
  return ffi::Error::Success();
}

}  // namespace

SPECJAX_HANDLER(update_successors, UpdateSuccessors,
                ffi::Ffi::Bind().Arg<Ints>().Arg<Words>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                    .Arg<Ints>().Arg<Floats>().Arg<Bools>().Arg<Floats>().Ret<Ints>());

SPECJAX_HANDLER(likeliest_successors, LikeliestSuccessors,
                ffi::Ffi::Bind().Arg<Ints>().Arg<Words>().Arg<Ints>().Arg<Bools>().Arg<Ints>()
                    .Arg<Words>().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                    .Arg<Floats>().Ret<Ints>().Ret<Floats>());

}  // namespace specjax
