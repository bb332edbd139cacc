// Casts between any two of NumPy's real types, which tell whether a value has changed its meaning.
//
// Invariant: a float may round to the nearest value of a float type, but not to infinity. Every
// other cast must give exactly the number that it was given.
// Complexity: O(count). A vectorised pass settles ordinary values, and an exact one any others.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

namespace ecore {

// A type as NumPy describes it: 'b', 'i', 'u' or 'f', and its bytes.
struct NumberType {
  char kind;
  size_t size;
};

namespace casts {

// NumPy's bool. Any byte but 0 is true.
struct Flag {
  uint8_t byte;
};

// NumPy's float16.
struct Half {
  uint16_t bits;
};

template <class To, class From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

// The value as one of C++'s own types.
template <class Number>
Number plain(Number number) {
  return number;
}

inline uint8_t plain(Flag flag) { return flag.byte != 0; }

inline float plain(Half half) {
  const uint32_t rest = half.bits & 0x7FFF, sign = uint32_t(half.bits & 0x8000) << 16;
  const uint32_t subnormal = same_bits<uint32_t>(float(int32_t(rest)) * 0x1p-24f);
  const uint32_t normal = (rest << 13) + ((rest < 0x7C00 ? 127u - 15 : 255u - 31) << 23);
  return same_bits<float>(sign | (rest < 0x400 ? subnormal : normal));
}

inline Half nearest_half(double value) {
  const auto sign = uint16_t(same_bits<uint64_t>(value) >> 48 & 0x8000);
  const double size = std::fabs(value);
  if (!(size < 65520)) return {uint16_t(sign | (std::isnan(value) ? 0x7E00 : 0x7C00))};
  // Doubles near `anchor` lie as far apart as halves near `size`, so the addition does the
  // rounding.
  const uint64_t exponent = std::max<uint64_t>(same_bits<uint64_t>(size) >> 52, 1023 - 14);
  const uint64_t anchor = (exponent + 42) << 52;
  const uint64_t steps = same_bits<uint64_t>(size + same_bits<double>(anchor)) - anchor;
  return {uint16_t(sign | (((exponent - (1023 - 14)) << 10) + steps))};
}

// Whether the float's whole part is a value of the integer type. False for NaN.
template <class Integer, class Float>
bool in_range(Float value) {
  using Limits = std::numeric_limits<Integer>;
  return (value >= Float(Limits::min())) & (value < 2 * Float(Limits::max() / 2 + 1));
}

// Writes `to`, and returns whether it means what `from` does.
template <class From, class To>
bool cast_one(From from, To& to) {
  constexpr bool kFromFloat = std::is_floating_point_v<From>;
  if constexpr (std::is_same_v<To, Flag>) {
    to.byte = from != 0;
    return (from == 0) | (from == 1);
  } else if constexpr (std::is_same_v<To, Half>) {
    to = nearest_half(double(from));
    if constexpr (kFromFloat) return (to.bits & 0x7FFF) != 0x7C00 || std::isinf(from);
    return plain(to) == double(from);
  } else if constexpr (std::is_integral_v<To> && kFromFloat) {
    to = To(in_range<To>(from) ? from : 0);
    return From(to) == from;
  } else if constexpr (std::is_integral_v<To>) {
    to = To(from);
    return (From(to) == from) & ((to < 0) == (from < 0));
  } else {
    to = To(from);
    if constexpr (std::numeric_limits<From>::digits <= std::numeric_limits<To>::digits) {
      return true;
    } else if constexpr (kFromFloat) {
      return (std::fabs(to) != To(INFINITY)) | (std::fabs(from) == From(INFINITY));
    } else {
      return From(in_range<From>(to) ? to : 0) == from;
    }
  }
}

template <class Float>
using BitsOf = std::conditional_t<sizeof(Float) == 4, uint32_t, uint64_t>;

// The bits of a two's complement number that lie beyond `kDigits` digits and maybe a sign.
template <int kDigits, bool kSigned, class Unsigned>
Unsigned excess(Unsigned number) {
  if constexpr (kDigits + kSigned >= std::numeric_limits<Unsigned>::digits) {
    return 0;
  } else {
    return Unsigned(number + (Unsigned{kSigned} << kDigits)) >> (kDigits + kSigned);
  }
}

// As cast_one(), but it returns 0 if the cast surely kept the meaning, and may doubt a large number
// that is fine. It uses only operations that every CPU has for whole vectors.
template <class From, class To>
auto cast_or_doubt(From from, To& to) {
  using Plain = std::conditional_t<std::is_same_v<To, Flag>, bool, To>;
  using Stored = std::conditional_t<std::is_same_v<To, Flag>, uint8_t, To>;
  constexpr int kFrom = std::numeric_limits<From>::digits, kTo = std::numeric_limits<Plain>::digits;
  if constexpr (std::is_same_v<To, Half> || sizeof(From) > 8) {
    return int{!cast_one(from, to)};
  } else if constexpr (std::is_integral_v<From>) {
    constexpr bool kSigned = std::is_signed_v<From> && std::is_signed_v<Plain>;
    if constexpr (std::is_same_v<To, float> && sizeof(From) == 8) {
      to = float(int32_t(from));
    } else {
      to = To{Stored(from)};
    }
    return excess<std::min(kFrom, kTo), kSigned>(std::make_unsigned_t<From>(from));
  } else if constexpr (std::is_floating_point_v<To>) {
    to = To(from);
    return int{kFrom > kTo && std::fabs(to) == To(INFINITY)};
  } else {
    // Adding this rounds a small float to a whole number, which its low bits then hold.
    constexpr From kAnchor = From(uint64_t{3} << (kFrom - 2));
    using Bits = BitsOf<From>;
    const From shifted = from + kAnchor;
    const Bits whole = same_bits<Bits>(shifted) - same_bits<Bits>(kAnchor);
    to = To{Stored(std::make_signed_t<Bits>(whole))};
    const Bits fraction = (same_bits<Bits>(shifted - kAnchor) ^ same_bits<Bits>(from)) << 1;
    return Bits(fraction | excess<std::min(kFrom - 2, kTo), std::is_signed_v<Plain>>(whole));
  }
}

template <class From, class To>
size_t cast_all(const From* __restrict from, To* __restrict to, size_t count) {
  decltype(cast_or_doubt(plain(*from), *to)) doubtful = 0;
  for (size_t i = 0; i < count; ++i) doubtful |= cast_or_doubt(plain(from[i]), to[i]);
  for (size_t i = 0; doubtful && i < count; ++i) {
    if (!cast_one(plain(from[i]), to[i])) return i;
  }
  return count;
}

// Calls visit() with a value of the type, which has at most 8 bytes.
template <class Visit>
size_t with_type(NumberType type, Visit visit) {
  const bool is_signed = type.kind == 'i', is_float = type.kind == 'f';
  if (type.kind == 'b') return visit(Flag{});
  switch (type.size) {
    case 1:
      return is_signed ? visit(int8_t{}) : visit(uint8_t{});
    case 2:
      return is_float ? visit(Half{}) : is_signed ? visit(int16_t{}) : visit(uint16_t{});
    case 4:
      return is_float ? visit(float{}) : is_signed ? visit(int32_t{}) : visit(uint32_t{});
    default:
      return is_float ? visit(double{}) : is_signed ? visit(int64_t{}) : visit(uint64_t{});
  }
}

}  // namespace casts

// Returns the index of the first value whose meaning the cast changes, or `count` if there is none.
// Both arrays are aligned and in native byte order. Only the source may be a long double.
inline size_t checked_cast(const void* source, NumberType from, void* target, NumberType to,
                           size_t count) {
  const auto cast_from = [&](auto given) {
    return casts::with_type(to, [&](auto wanted) {
      return casts::cast_all(static_cast<const decltype(given)*>(source),
                             static_cast<decltype(wanted)*>(target), count);
    });
  };
  return from.size > 8 ? cast_from(0.0L) : casts::with_type(from, cast_from);
}

}  // namespace ecore
