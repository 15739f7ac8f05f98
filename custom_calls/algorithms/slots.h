// Ranges of a slot table. Whatever falls outside the table reads as -1 and is not written.
#pragma once

#include <cstdint>
#include <vector>

#include "algorithms/parallel.h"

namespace specjax {

struct SlotTable {
  int32_t* data;
  int64_t rows, columns;
};

// `count` columns of one row, and where their values stand in a flat array.
struct Range {
  int64_t row, start, count, offset;
};

void read_range(const SlotTable& table, const Range& range, int32_t* values);

// Where ranges overlap, the later one wins.
void write_ranges(const Workers& workers, const SlotTable& table, const std::vector<Range>& ranges,
                  const int32_t* values);

// Columns start:end of each row, their values laid end to end and cut off at `size`.
std::vector<Range> packed_ranges(int64_t batch, const int32_t* rows, const int32_t* start,
                                 const int32_t* end, int64_t size);

// Fills a row of the table's width: `length` committed slots, one branch's `steps`, then -1.
void read_branch(const SlotTable& table, int64_t row, int64_t length, int64_t branch, int64_t steps,
                 int32_t* values);

inline int32_t value_or_none(const int32_t* values, int64_t size, int64_t index) {
  return 0 <= index && index < size ? values[index] : -1;
}

}  // namespace specjax
