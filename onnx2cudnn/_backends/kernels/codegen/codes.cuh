// Types of 8 bits or fewer, each in a byte of its own, and the way from floats to codes and back.

template <int BITS, bool SIGNED>
struct SmallInteger {
  u8 bits;
  SmallInteger() = default;
  explicit SmallInteger(i64 x) : bits(x & (1 << BITS) - 1) {}
  operator int() const { return SIGNED ? i8(bits << 8 - BITS) >> 8 - BITS : bits & (1 << BITS) - 1; }
};

// What a format has besides finite numbers: as IEEE 754, one NaN of each sign, a NaN in place of
// negative zero, or nothing.
enum class Specials { ieee, nan, unsigned_nan, none };

inline float two_to_the(int exponent) { return __int_as_float(exponent + 127 << 23); }

template <int EXPONENT, int MANTISSA, int BIAS, Specials SPECIALS>
struct SmallFloat {
  static constexpr int SIGN = 1 << EXPONENT + MANTISSA;
  static constexpr int LARGEST = SPECIALS == Specials::ieee ? SIGN - 1 - (1 << MANTISSA)
                                 : SPECIALS == Specials::nan ? SIGN - 2 : SIGN - 1;
  static constexpr bool IS_E4M3 = SPECIALS == Specials::nan, IS_E5M2 = SPECIALS == Specials::ieee;
  u8 bits;

  SmallFloat() = default;

  explicit SmallFloat(float x) {
    int sign = __float_as_int(x) < 0 ? SIGN : 0;
    float size = fminf(fabsf(x), 1e30f);
    int exponent = max((__float_as_int(size) >> 23) - 127, 1 - BIAS);
    int code = (exponent + BIAS - 1 << MANTISSA) + int(rintf(size * two_to_the(MANTISSA - exponent)));
    if (SPECIALS == Specials::unsigned_nan) bits = x != x || code > LARGEST ? SIGN : code ? sign | code : 0;
    else if (SPECIALS == Specials::none) bits = x != x ? sign ^ SIGN : sign | min(code, LARGEST);
    else bits = sign | (x != x ? SIGN - 1 : min(code, LARGEST + 1));
  }

  static SmallFloat from_bits(int bits) { SmallFloat x; x.bits = bits; return x; }

  static SmallFloat saturated(float x) {
#if __CUDA_ARCH__ >= 890
    u16 pair;
    if constexpr (IS_E4M3) asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    if constexpr (IS_E5M2) asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    if constexpr (IS_E4M3 || IS_E5M2) return from_bits(pair);
#endif
    float largest = from_bits(LARGEST);
    return SmallFloat(x > largest ? largest : x < -largest ? -largest : x);
  }

  operator float() const {
#if __CUDA_ARCH__ >= 890
    if constexpr (IS_E4M3) {
      u32 pair;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(bits)));
      return f16::from_bits(pair);
    }
#endif
    int code = bits & SIGN - 1, exponent = max(code >> MANTISSA, 1);
    float size = (code - (exponent - 1 << MANTISSA)) * two_to_the(exponent - BIAS - MANTISSA);
    if (code > LARGEST) size = IS_E5M2 && code == LARGEST + 1 ? INF : INF - INF;
    if (SPECIALS == Specials::unsigned_nan && bits == SIGN) size = INF - INF;
    return bits & SIGN ? -size : size;
  }
};

// Takes only powers of two that it can hold, and NaN: the lowering of a cast does the rounding.
struct float8_e8m0fnu {
  u8 bits;
  float8_e8m0fnu() = default;
  explicit float8_e8m0fnu(float x) : bits(__float_as_int(x) >> 23) {}
  operator float() const { return __int_as_float(bits << 23 | (bits == 0 || bits == 255) << 22); }
};

using int2_t = SmallInteger<2, true>;
using uint2_t = SmallInteger<2, false>;
using int4_t = SmallInteger<4, true>;
using uint4_t = SmallInteger<4, false>;
using float4_e2m1fn = SmallFloat<2, 1, 1, Specials::none>;
using float6_e2m3fn = SmallFloat<2, 3, 1, Specials::none>;
using float6_e3m2fn = SmallFloat<3, 2, 3, Specials::none>;
using float8_e4m3fn = SmallFloat<4, 3, 7, Specials::nan>;
using float8_e4m3fnuz = SmallFloat<4, 3, 8, Specials::unsigned_nan>;
using float8_e5m2 = SmallFloat<5, 2, 15, Specials::ieee>;
using float8_e5m2fnuz = SmallFloat<5, 2, 16, Specials::unsigned_nan>;

// Adding this rounds a float to an integer, which is then the sum's low bits. The instructions
// that convert have an eighth of the rate.
constexpr float ROUNDER = 12582912.f;

inline float rounded_within(float x, float low, float high) { return fminf(fmaxf(x, low), high) + ROUNDER; }

// As `rounded_within`, to about 2^-16 of a step, in two instructions: an FMA can saturate to [0, 1].
template <int LOW, int HIGH>
float requantized(float x, float reciprocal, float zero) {
  constexpr float SPAN = HIGH - LOW;
  return fmaf(__saturatef(fmaf(x, reciprocal * (1 / SPAN), (zero - LOW) * (1 / SPAN))), SPAN, ROUNDER + LOW);
}

template <class T>
float from_code(T code) {
  if constexpr (sizeof(T) <= 2) return __int_as_float(__float_as_int(ROUNDER) + code) - ROUNDER;
  else return code;
}

// The greatest of N codes each, two in an instruction: a 16-bit maximum is right in its high byte.
template <class T, int N>
struct GreatestCodes {
  static constexpr bool SIGNED = T(-1) < 0;
  u32 even[N / 4], odd[N / 4];

  GreatestCodes() { EACH(i, N / 4) even[i] = odd[i] = SIGNED ? 0x80008000 : 0; }

  static u32 greater(u32 a, u32 b) { return SIGNED ? __vmaxs2(a, b) : __vmaxu2(a, b); }

  template <class... Stride>
  void take(const T* from, Stride... stride) {
    Vector<u32, N / 4> words;
    if constexpr (sizeof...(stride)) load(reinterpret_cast<T (&)[N]>(words), from, stride...);
    else words = *reinterpret_cast<const Vector<u32, N / 4>*>(from);
    EACH(i, N / 4) even[i] = greater(even[i], words.lane[i] << 8), odd[i] = greater(odd[i], words.lane[i]);
  }

  T operator[](int i) const { return (i % 2 ? odd : even)[i / 4] >> (i % 4 < 2 ? 8 : 24); }
};
