#include "algorithms/slots.h"

#include <algorithm>

namespace specjax {
namespace {

// The part of a range that lies in the table.
Range inside(const SlotTable& table, const Range& range) {
  const int64_t start = std::max<int64_t>(range.start, 0);
  const int64_t end = std::min(range.start + range.count, table.columns);
  if (range.row < 0 || range.row >= table.rows || start >= end) return {0, 0, 0, range.offset};
  return {range.row, start, end - start, range.offset + start - range.start};
}

int32_t* first_cell(const SlotTable& table, const Range& range) {
  return table.data + range.row * table.columns + range.start;
}

}  // namespace

void read_range(const SlotTable& table, const Range& range, int32_t* values) {
  const Range found = inside(table, range);
  if (found.count < range.count) std::fill_n(values + range.offset, range.count, -1);
  std::copy_n(first_cell(table, found), found.count, values + found.offset);
}

void write_ranges(const Workers& workers, const SlotTable& table, const std::vector<Range>& ranges,
                  const int32_t* values) {
  int64_t cells = 0;
  for (const Range& range : ranges) cells += range.count;
  // Threads divide the rows, not the requests, so that requests which share a row stay in order.
  constexpr int64_t kCellsPerPart = 1 << 16;
  const int64_t parts = std::clamp<int64_t>(cells / kCellsPerPart, 1, std::max(workers.count, 1));
  parallel_for(workers, parts, cells, [&](int64_t part) {
    for (const Range& range : ranges) {
      const Range found = inside(table, range);
      if (parts > 1 && found.row % parts != part) continue;
      std::copy_n(values + found.offset, found.count, first_cell(table, found));
    }
  });
}

std::vector<Range> packed_ranges(int64_t batch, const int32_t* rows, const int32_t* start,
                                 const int32_t* end, int64_t size) {
  std::vector<Range> ranges(batch);
  for (int64_t b = 0, offset = 0; b < batch; offset += ranges[b++].count) {
    const int64_t count = std::clamp<int64_t>(int64_t{end[b]} - start[b], 0, size - offset);
    ranges[b] = {rows[b], start[b], count, offset};
  }
  return ranges;
}

void read_branch(const SlotTable& table, int64_t row, int64_t length, int64_t branch, int64_t steps,
                 int32_t* values) {
  const int64_t committed = std::clamp<int64_t>(length, 0, table.columns);
  const int64_t drafted = length < 0 ? 0 : std::min(steps, table.columns - committed);
  read_range(table, {row, 0, committed, 0}, values);
  read_range(table, {row, committed + branch * steps, drafted, committed}, values);
  std::fill(values + committed + drafted, values + table.columns, -1);
}

}  // namespace specjax
