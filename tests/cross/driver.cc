// With no arguments, prints the instruction set that the library chooses. With SET FORMAT, reads a
// matmul's operands, and writes the matrix's columns and then the result of each pass.
#include <cstdio>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "algorithms/kernels.h"

namespace specjax {

extern "C" const char* specjax_instruction_set();
extern "C" bool specjax_use_instruction_set(const char* name);
extern const QuantizedKernels kEmulatedAmx;

// An array comes after its size in bytes. Past the end of the input, arrays are empty.
template <typename Element>
std::vector<Element> next_array() {
  int64_t bytes;
  if (std::fread(&bytes, sizeof(bytes), 1, stdin) != 1) return {};
  std::vector<Element> array(bytes / sizeof(Element));
  if (bytes && std::fread(array.data(), bytes, 1, stdin) != 1) std::abort();
  return array;
}

const float* or_null(const std::vector<float>& array) { return array.empty() ? nullptr : array.data(); }
void print(const std::vector<float>& array) { std::fwrite(array.data(), sizeof(float), array.size(), stdout); }

const QuantizedKernels& kernels_named(const char* name) {
#if defined(__x86_64__)
  if (std::string_view(name) == "emulated") return kEmulatedAmx;
#endif
  if (!specjax_use_instruction_set(name)) std::abort();
  return quantized_kernels();
}

void run(const char* set, const char* format) {
  const auto sizes = next_array<int64_t>();
  const int64_t inputs = sizes[0], outputs = sizes[1], gated = sizes[2];
  const auto bytes = next_array<char>();
  const auto x = next_array<float>(), norm = next_array<float>(), bias = next_array<float>(),
             residual = next_array<float>();
  const Matrix buffer{bytes.data(), ElementType::kU8, 1, {int64_t(bytes.size()), -1, -1, -1}};
  const QuantizedMatrix matrix(kernels_named(set), format, buffer);
  if (!matrix.matches(inputs, gated)) std::abort();

  std::vector<float> column(inputs);
  for (int64_t i = 0; i < matrix.columns(); ++i) {
    matrix.read_column(i, column.data());
    print(column);
  }
  for (std::vector<int32_t> rows; !(rows = next_array<int32_t>()).empty();) {
    std::vector<float> out(x.size() / inputs * outputs);
    matrix.linear({1, nullptr, nullptr},
                  {x.data(), buffer, or_null(norm), or_null(bias), or_null(residual), out.data(),
                   rows.data(), int64_t(rows.size()), inputs, outputs, 0, gated != 0, false});
    print(out);
  }
}

}  // namespace specjax

int main(int count, char** arguments) {
  if (count == 3) {
    specjax::run(arguments[1], arguments[2]);
  } else {
    std::fputs(specjax::specjax_instruction_set(), stdout);
  }
}
