#include "algorithms/kv.h"

#include "handlers/handler.h"

namespace specjax {
namespace {

bool has_slot_axis(const ffi::AnyBuffer& buffer, int64_t axis) {
  return axis >= 1 && extent(buffer, axis) >= 0;
}

// Leading axes, such as a stack's layers, are merged into the batch until it has `batch` rows.
DenseCache dense_cache(const ffi::AnyBuffer& buffer, int64_t axis, int64_t batch = 0) {
  const auto shape = buffer.dimensions();
  DenseCache cache{static_cast<char*>(buffer.untyped_data()), shape[0], 1, shape[axis],
                   static_cast<int64_t>(ffi::ByteWidth(buffer.element_type()))};
  for (int64_t i = 1; i < axis; ++i) (cache.batch < batch ? cache.batch : cache.planes) *= shape[i];
  for (size_t i = axis + 1; i < shape.size(); ++i) cache.entry_bytes *= shape[i];
  return cache;
}

ffi::Error WriteKv(ffi::ThreadPool pool, ffi::AnyBuffer before, ffi::AnyBuffer new_rows, Ints start,
                   Out<ffi::AnyBuffer> after, int64_t axis) {
  SPECJAX_REQUIRE(updated_in_place(before, *after));
  SPECJAX_REQUIRE(has_slot_axis(*after, axis) && has_slot_axis(new_rows, axis));
  const DenseCache cache = dense_cache(*after, axis, extent(start, 0));
  const DenseCache entries = dense_cache(new_rows, axis, extent(start, 0));
  SPECJAX_REQUIRE(entries.batch == cache.batch && entries.planes == cache.planes &&
                  entries.entry_bytes == cache.entry_bytes && have_shape({cache.batch}, start));
  write_kv(workers_of(pool), cache, entries, start.typed_data());
  return ffi::Error::Success();
}

// Replaces one row of the first axis. A row out of range writes nothing.
ffi::Error WriteRow(ffi::ThreadPool pool, ffi::AnyBuffer before, ffi::AnyBuffer own, Ints row,
                    Out<ffi::AnyBuffer> after) {
  SPECJAX_REQUIRE(updated_in_place(before, *after));
  const int64_t rows = extent(*after, 0), bytes = own.size_bytes();
  SPECJAX_REQUIRE(rows * bytes == static_cast<int64_t>(after->size_bytes()) && have_shape({1}, row));
  write_kv(workers_of(pool), {static_cast<char*>(after->untyped_data()), 1, 1, rows, bytes},
           {static_cast<char*>(own.untyped_data()), 1, 1, 1, bytes}, row.typed_data());
  return ffi::Error::Success();
}

ffi::Error CommitKv(ffi::ThreadPool pool, ffi::AnyBuffer before, Ints start, Ints path, Ints count,
                    Out<ffi::AnyBuffer> after, int64_t axis) {
  SPECJAX_REQUIRE(updated_in_place(before, *after));
  SPECJAX_REQUIRE(has_slot_axis(*after, axis));
  const DenseCache cache = dense_cache(*after, axis, extent(start, 0));
  const int64_t width = extent(path, 1);
  SPECJAX_REQUIRE(have_shape({cache.batch}, start, count));
  SPECJAX_REQUIRE(have_shape({cache.batch, width}, path));
  commit_kv(workers_of(pool), cache, start.typed_data(), path.typed_data(), width,
            count.typed_data());
  return ffi::Error::Success();
}

ffi::Error MoveKv(ffi::ThreadPool pool, ffi::AnyBuffer before, Ints sources, Ints destinations,
                  Out<ffi::AnyBuffer> after, int64_t axis) {
  SPECJAX_REQUIRE(updated_in_place(before, *after));
  SPECJAX_REQUIRE(has_slot_axis(*after, axis));
  const DenseCache cache = dense_cache(*after, axis);
  const int64_t width = extent(sources, 1);
  SPECJAX_REQUIRE(have_shape({cache.batch, width}, sources, destinations));
  move_kv(workers_of(pool), cache, sources.typed_data(), destinations.typed_data(), width);
  return ffi::Error::Success();
}

}  // namespace

SPECJAX_HANDLER(write_kv, WriteKv,
                threaded().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<Ints>()
                    .Ret<ffi::AnyBuffer>().Attr<int64_t>("axis"));

SPECJAX_HANDLER(write_row, WriteRow,
                threaded().Arg<ffi::AnyBuffer>().Arg<ffi::AnyBuffer>().Arg<Ints>()
                    .Ret<ffi::AnyBuffer>());

SPECJAX_HANDLER(commit_kv, CommitKv,
                threaded().Arg<ffi::AnyBuffer>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                    .Ret<ffi::AnyBuffer>().Attr<int64_t>("axis"));

SPECJAX_HANDLER(move_kv, MoveKv,
                threaded().Arg<ffi::AnyBuffer>().Arg<Ints>().Arg<Ints>()
                    .Ret<ffi::AnyBuffer>().Attr<int64_t>("axis"));

}  // namespace specjax
