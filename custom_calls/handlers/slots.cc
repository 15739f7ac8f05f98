#include "algorithms/slots.h"

#include "handlers/requests.h"

namespace specjax {
namespace {

bool is_table(const Ints& buffer) { return buffer.dimensions().size() == 2; }

SlotTable table_of(const Ints& buffer) {
  return {buffer.typed_data(), extent(buffer, 0), extent(buffer, 1)};
}

// Request b's range, where each request has a row of `size` values.
Range padded_range(const Ints& rows, const Ints& start, const Ints& count, int64_t size,
                   int64_t b) {
  const int64_t length = std::clamp<int64_t>(count.typed_data()[b], 0, size);
  return {rows.typed_data()[b], start.typed_data()[b], length, b * size};
}

ffi::Error WriteSlots(ffi::ThreadPool pool, Ints before, Ints rows, Ints start, Ints count,
                      Ints slots, Out<Ints> table) {
  const int64_t batch = extent(slots, 0), size = extent(slots, 1);
  SPECJAX_REQUIRE(is_table(*table) && updated_in_place(before, *table));
  SPECJAX_REQUIRE(have_shape({batch}, rows, start, count) && have_shape({batch, size}, slots));
  std::vector<Range> ranges(batch);
  for (int64_t b = 0; b < batch; ++b) ranges[b] = padded_range(rows, start, count, size, b);
  write_ranges(workers_of(pool), table_of(*table), ranges, slots.typed_data());
  return ffi::Error::Success();
}

ffi::Error ReadSlots(ffi::ThreadPool pool, Ints table, Ints rows, Ints start, Ints count,
                     Out<Ints> slots) {
  const int64_t batch = extent(*slots, 0), size = extent(*slots, 1);
  SPECJAX_REQUIRE(is_table(table) && have_shape({batch}, rows, start, count));
  SPECJAX_REQUIRE(have_shape({batch, size}, *slots));
  for_each_request(pool, batch, 8 + size / 8, [&](int64_t b) {
    const Range range = padded_range(rows, start, count, size, b);
    read_range(table_of(table), range, slots->typed_data());
    std::fill_n(slots->typed_data() + range.offset + range.count, size - range.count, -1);
  });
  return ffi::Error::Success();
}

ffi::Error AcceptedSlots(ffi::ThreadPool pool, Ints slots, Ints path, Out<Ints> accepted) {
  const int64_t batch = extent(slots, 0), nodes = extent(slots, 1), width = extent(path, 1);
  SPECJAX_REQUIRE(have_shape({batch, nodes}, slots) && have_shape({batch, width}, path, *accepted));
  for_each_request(pool, batch, width, [&](int64_t b) {
    for (int64_t at = b * width; at < (b + 1) * width; ++at) {
      accepted->typed_data()[at] =
          value_or_none(slots.typed_data() + b * nodes, nodes, path.typed_data()[at]);
    }
  });
  return ffi::Error::Success();
}

ffi::Error WritePacked(ffi::ThreadPool pool, Ints before, Ints rows, Ints start, Ints end,
                       Ints slots, Out<Ints> table) {
  const int64_t batch = extent(rows, 0);
  SPECJAX_REQUIRE(is_table(*table) && updated_in_place(before, *table));
  SPECJAX_REQUIRE(have_shape({batch}, rows, start, end));
  const auto ranges = packed_ranges(batch, rows.typed_data(), start.typed_data(), end.typed_data(),
                                    slots.element_count());
  write_ranges(workers_of(pool), table_of(*table), ranges, slots.typed_data());
  return ffi::Error::Success();
}

ffi::Error ReadPacked(ffi::ThreadPool pool, Ints table, Ints rows, Ints start, Ints end,
                      Out<Ints> slots) {
  const int64_t batch = extent(rows, 0), size = slots->element_count();
  SPECJAX_REQUIRE(is_table(table) && have_shape({batch}, rows, start, end));
  const auto ranges =
      packed_ranges(batch, rows.typed_data(), start.typed_data(), end.typed_data(), size);
  const int64_t total = ranges.empty() ? 0 : ranges.back().offset + ranges.back().count;
  for_each_request(pool, batch, 8 + total / (8 * batch + 1),
                   [&](int64_t b) { read_range(table_of(table), ranges[b], slots->typed_data()); });
  std::fill_n(slots->typed_data() + total, size - total, -1);
  return ffi::Error::Success();
}

ffi::Error BranchRows(ffi::ThreadPool pool, Ints table, Ints rows, Ints lengths, Out<Ints> branches,
                      int32_t steps) {
  const int64_t batch = extent(rows, 0), topk = extent(*branches, 1), columns = extent(table, 1);
  SPECJAX_REQUIRE(is_table(table) && have_shape({batch}, rows, lengths) && steps >= 0);
  SPECJAX_REQUIRE(have_shape({batch, topk, columns}, *branches));
  for_each_request(pool, batch, topk * columns / 8, [&](int64_t b) {
    for (int64_t k = 0; k < topk; ++k) {
      read_branch(table_of(table), rows.typed_data()[b], lengths.typed_data()[b], k, steps,
                  branches->typed_data() + (b * topk + k) * columns);
    }
  });
  return ffi::Error::Success();
}

// Serial: an entry's place depends on all before it, and finding that is most of the work.
ffi::Error PackAccepted(Ints index, Ints slots, Out<Ints> accepted) {
  const int64_t entries = index.element_count(), size = accepted->element_count();
  const int64_t known = slots.element_count();
  SPECJAX_REQUIRE(entries <= size);
  int32_t* next = accepted->typed_data();
  for (int64_t i = 0; i < entries; ++i) {
    const int32_t flat = index.typed_data()[i];
    if (flat >= 0) *next++ = value_or_none(slots.typed_data(), known, flat);
  }
  std::fill(next, accepted->typed_data() + size, -1);
  return ffi::Error::Success();
}

auto takes_ranges() {
  return threaded().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>();
}

}  // namespace

SPECJAX_HANDLER(write_slots, WriteSlots, takes_ranges().Arg<Ints>().Ret<Ints>());
SPECJAX_HANDLER(read_slots, ReadSlots, takes_ranges().Ret<Ints>());
SPECJAX_HANDLER(accepted_slots, AcceptedSlots,
                threaded().Arg<Ints>().Arg<Ints>().Ret<Ints>());

SPECJAX_HANDLER(sglang_write_slots, WritePacked, takes_ranges().Arg<Ints>().Ret<Ints>());
SPECJAX_HANDLER(sglang_read_slots, ReadPacked, takes_ranges().Ret<Ints>());
SPECJAX_HANDLER(sglang_branch_rows, BranchRows,
                threaded().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                    .Ret<Ints>().Attr<int32_t>("steps"));
SPECJAX_HANDLER(sglang_accepted_slots, PackAccepted,
                ffi::Ffi::Bind().Arg<Ints>().Arg<Ints>().Ret<Ints>());

}  // namespace specjax
