#include "algorithms/quantized.h"

#include <algorithm>
#include <charconv>

#include "algorithms/kernels.h"

namespace specjax {
namespace {

// Rows are taken this many at a time, so that they stay in the L2 cache while the strips pass.
constexpr int64_t kBandRows = 132, kBandBytes = 384 << 10;
// Up to this many rows, each thread rounds its own copy, which costs less than a barrier.
constexpr int64_t kRowsRoundedByEach = 8;
constexpr int64_t kItemBytes = 32 << 10;  // of weights, that a thread takes at a time

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Removes the text up to the next `separator`, and returns it.
std::string_view next_word(std::string_view& text, char separator) {
  const std::string_view word = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), word.size() + 1));
  return word;
}

// 0 if it is no number.
int64_t number(std::string_view word) {
  int32_t value = 0;
  std::from_chars(word.data(), word.data() + word.size(), value);
  return value;
}

}  // namespace

QuantizedMatrix::QuantizedMatrix(const QuantizedKernels& kernels, std::string_view format,
                                 const Matrix& buffer)
    : kernels_(kernels) {
  next_word(format, ' ');  // the layout
  next_word(format, ' ');  // the dtype that XLA would multiply in
  inputs_ = number(next_word(format, ' '));
  if (buffer.type != ElementType::kU8 || buffer.rank != 1 || inputs_ <= 0) return;
  int64_t used = 0;
  while (!format.empty()) {
    const std::string_view name = next_word(format, ':');
    const int64_t columns = number(next_word(format, ' '));
    const BlockKernels* type = kernels.types;
    while (type->name && name != type->name) ++type;
    if (count_ == kMostParts || !type->name || columns <= 0 || inputs_ % type->weights) return;
    const int64_t strips = divide_up(columns, kStrip), bytes = inputs_ / type->weights * type->bytes * kStrip;
    if (strips > (buffer.shape[0] - used) / bytes) return;
    parts_[count_++] = {type, static_cast<const char*>(buffer.data) + used, columns_, columns, bytes};
    columns_ += columns;
    used += divide_up(strips * bytes, 64) * 64;
  }
  valid_ = count_ > 0 && used == buffer.shape[0];
}

bool QuantizedMatrix::matches(int64_t inputs, bool gated) const {
  return valid_ && inputs == inputs_ && (!gated || (count_ == 2 && columns_ == 2 * parts_[0].columns));
}

void QuantizedMatrix::read_column(int64_t column, float* out) const {
  const Part* part = parts_;
  for (; column >= part->columns; ++part) column -= part->columns;
  part->type->read_column(part->strips + column / kStrip * part->strip_bytes, inputs_, column % kStrip, out);
}

// Some rows of x, and the work of multiplying them by every strip.
struct QuantizedMatrix::Band {
  const QuantizedMatrix& matrix;
  Linear a;
  // Where each part's rounded rows are, in bytes for each row. Parts of one type share them.
  int64_t offsets[kMostParts] = {}, row_bytes = 0;
  bool rounds[kMostParts] = {};
  int64_t strips = 0, strips_per_item = 1;
  char* shared = nullptr;  // the rounded rows, unless each thread has its own

  Band(const QuantizedMatrix& matrix, const Linear& a) : matrix(matrix), a(a) {
    for (int i = 0; i < matrix.count_; ++i) {
      const Part& part = matrix.parts_[i];
      int same = 0;
      while (matrix.parts_[same].type != part.type) ++same;
      rounds[i] = same == i && part.type->quantize_row;
      offsets[i] = same == i ? row_bytes : offsets[same];
      if (rounds[i]) row_bytes += part.type->rounded_bytes(a.inputs);
      if (i == 0 || !a.gated) strips += divide_up(part.columns, kStrip);
    }
  }

  void quantize_row(int64_t row, char* rounded) const {
    for (int i = 0; i < matrix.count_; ++i) {
      if (rounds[i]) matrix.parts_[i].type->quantize_row(a, row, rounded + offsets[i] * a.row_count);
    }
  }

  void multiply(int i, int64_t strip, const char* rounded, float* sums) const {
    const Part& part = matrix.parts_[i];
    std::fill_n(sums, a.row_count * kStrip, 0.0f);
    part.type->multiply(a, part.strips + strip * part.strip_bytes, rounded + offsets[i] * a.row_count, sums);
  }

  // Returns the part that has the matrix's `strip`, and makes that an index into the part.
  int locate(int64_t& strip) const {
    int i = 0;
    while (strip * kStrip >= matrix.parts_[i].columns) strip -= divide_up(matrix.parts_[i++].columns, kStrip);
    return i;
  }

  // Nothing has asked for a thread's first weights, which can arrive while it rounds the rows.
  void fetch_start(int64_t strip) const {
    const Part& part = matrix.parts_[locate(strip)];
    for (int byte = 0; byte < kLead; byte += 64) fetch(uintptr_t(part.strips + strip * part.strip_bytes) + byte);
  }

  void run_strip(int64_t strip, const char* rounded) const {
    const int i = locate(strip);
    const Part& part = matrix.parts_[i];
    const int64_t column = part.first_column + strip * kStrip;
    // The outputs' cache lines were last on another core, so fetching them starts early.
    for (int64_t row = 0; row < a.row_count; ++row) {
      for (int64_t i = column; i < std::min(column + kStrip, a.outputs); i += 16) {
        const int64_t at = a.rows[row] * a.outputs + i;
        __builtin_prefetch(a.out + at, 1);
        if (a.residual) __builtin_prefetch(a.residual + at);
      }
    }
    alignas(64) float sums[kBandRows * kStrip], values[kBandRows * kStrip];
    multiply(i, strip, rounded, sums);
    if (a.gated) multiply(1, strip, rounded, values);
    matrix.kernels_.finish(a, column, std::min<int64_t>(kStrip, part.columns - strip * kStrip), sums, values);
  }

  static void run_item(const void* context, int64_t item, bool first) {
    const Band& band = *static_cast<const Band*>(context);
    if (first) band.fetch_start(item * band.strips_per_item);
    char* rounded = band.shared;
    if (!rounded) {
      rounded = static_cast<char*>(thread_scratch(band.row_bytes * band.a.row_count));
      for (int64_t row = 0; first && row < band.a.row_count; ++row) band.quantize_row(row, rounded);
    }
    const int64_t end = std::min(band.strips, (item + 1) * band.strips_per_item);
    for (int64_t strip = item * band.strips_per_item; strip < end; ++strip) band.run_strip(strip, rounded);
  }

  void run(const Workers& workers) {
    shared = nullptr;
    if (a.row_count > kRowsRoundedByEach) {
      shared = static_cast<char*>(thread_scratch(row_bytes * a.row_count));
      parallel_for(workers, a.row_count, a.row_count * a.inputs,
                   [&](int64_t row) { quantize_row(row, shared); });
    } else {
      strips_per_item = divide_up(kItemBytes, matrix.parts_[0].strip_bytes * (1 + a.gated));
    }
    parallel_for(workers, divide_up(strips, strips_per_item),
                 matrix.columns_ * a.inputs / 128 * (4 + a.row_count), run_item, this);
  }
};

void QuantizedMatrix::linear(const Workers& workers, const Linear& a) const {
  Band band(*this, a);
  const int64_t most = std::clamp<int64_t>(kBandBytes / (band.row_bytes + 1), 48, kBandRows);
  for (int64_t i = 0, bands = divide_up(a.row_count, most); i < bands; ++i) {
    band.a.rows = a.rows + a.row_count * i / bands;
    band.a.row_count = a.row_count * (i + 1) / bands - a.row_count * i / bands;
    band.run(workers);
  }
}

}  // namespace specjax
