// The one kernel that torch's casts, strided copies and concatenations come down to.
#include <cmath>
#include <complex>
#include <cstdint>
#include <cstring>

#include "machine.hpp"

namespace {

// It holds every value of every type below exactly.
using Number = std::complex<long double>;

struct BFloat16 {
  uint16_t bits;
  BFloat16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, sizeof wide);
    bits = std::isnan(value) ? 0x7fc0 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t wide = uint32_t(bits) << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
  }
};

struct Type {
  Number (*read)(const char*);
  void (*write)(char*, Number);
};

// torch makes 16-bit floats by way of float32.
template <class T, class Via = T>
Type real() {
  return {[](const char* at) { return Number(Via(*(const T*)at)); },
          [](char* at, Number value) { *(T*)at = T(Via(value.real())); }};
}

template <class T>
Type complex() {
  return {[](const char* at) { return Number(*(const std::complex<T>*)at); },
          [](char* at, Number value) { *(std::complex<T>*)at = std::complex<T>(value); }};
}

const std::map<std::string, Type> TYPES = {
    {"bool", real<bool>()},           {"uint8", real<uint8_t>()},
    {"int8", real<int8_t>()},         {"int16", real<int16_t>()},
    {"int32", real<int32_t>()},       {"int64", real<int64_t>()},
    {"float32", real<float>()},       {"float16", real<_Float16, float>()},
    {"float64", real<double>()},      {"bfloat16", real<BFloat16, float>()},
    {"complex64", complex<float>()},  {"complex128", complex<double>()},
};

struct Axis {
  int64_t length, to_step, from_step;
};

using Assign = std::function<void(char* to, const char* from)>;

void walk(const Axis* axis, const Axis* end, char* to, const char* from, const Assign& assign) {
  if (axis == end) return assign(to, from);
  for (int64_t i = 0; i < axis->length; i++) {
    walk(axis + 1, end, to + i * axis->to_step, from + i * axis->from_step, assign);
  }
}

}  // namespace

// Steps are in bytes. Returns false for a cast that it doesn't know.
extern "C" int standin_strided_copy(char* to, const char* to_type, const char* from,
                                    const char* from_type, size_t itemsize, const Axis* first,
                                    int ndim, cudaStream_t stream) {
  Assign assign = [itemsize](char* to, const char* from) { memcpy(to, from, itemsize); };
  if (strcmp(to_type, from_type)) {
    if (!TYPES.count(to_type) || !TYPES.count(from_type)) return false;
    Type target = TYPES.at(to_type), source = TYPES.at(from_type);
    assign = [=](char* to, const char* from) { target.write(to, source.read(from)); };
  }
  std::vector<Axis> axes(first, first + ndim);
  LOCKED;
  machine().note("kernel torch");
  machine().enqueue(machine().stream(stream),
                    [=] { walk(axes.data(), axes.data() + ndim, to, from, assign); });
  return true;
}
