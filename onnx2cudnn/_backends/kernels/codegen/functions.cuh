// The pointwise primitives, each named fn_ and its name. They agree with their NumPy meanings.

template <class T> constexpr bool is_float = T(0.5) != T(0) && T(0.5) != T(1);

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

#define UNARY(name, result) template <class T> T fn_##name(T x) { return result; }
#define BINARY(name, result) template <class T> T fn_##name(T x, T y) { return result; }
#define FROM_LIBRARY(name) UNARY(name, name(x))

FROM_LIBRARY(exp) FROM_LIBRARY(log) FROM_LIBRARY(sqrt) FROM_LIBRARY(erf)
FROM_LIBRARY(sin) FROM_LIBRARY(cos) FROM_LIBRARY(tan)
FROM_LIBRARY(asin) FROM_LIBRARY(acos) FROM_LIBRARY(atan)
FROM_LIBRARY(sinh) FROM_LIBRARY(cosh) FROM_LIBRARY(tanh)
FROM_LIBRARY(asinh) FROM_LIBRARY(acosh) FROM_LIBRARY(atanh)
FROM_LIBRARY(floor) FROM_LIBRARY(ceil) FROM_LIBRARY(expm1) FROM_LIBRARY(log1p)
UNARY(round, rint(x))
UNARY(neg, -x)
UNARY(abs, x < 0 ? -x : x + T(0))
UNARY(sign, x > 0 ? T(1) : x < 0 ? T(-1) : x)
UNARY(not, ~x)
UNARY(copy, x)
inline bool fn_not(bool x) { return !x; }

BINARY(add, x + y) BINARY(sub, x - y) BINARY(mul, x * y)
BINARY(and, x & y) BINARY(or, x | y) BINARY(xor, x ^ y)
BINARY(shift_left, u64(y) < 8 * sizeof(T) ? T(u64(x) << y) : T(0))
BINARY(shift_right, u64(y) < 8 * sizeof(T) ? T(x >> y) : T(x < 0 ? -1 : 0))

inline u64 fn_scramble(u64 x) {
  x *= 0x9E3779B97F4A7C15ull;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
  return x ^ (x >> 31);
}

// NaN wins, unlike in fmin and fmax.
BINARY(min, x < y || x != x ? x : y)
BINARY(max, x > y || x != x ? x : y)
#if __CUDA_ARCH__ >= 800
inline float fn_min(float x, float y) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
inline float fn_max(float x, float y) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y)); return x; }
#endif

template <class T> bool fn_equal(T x, T y) { return x == y; }
template <class T> bool fn_less(T x, T y) { return x < y; }
template <class T> bool fn_less_equal(T x, T y) { return x <= y; }
template <class T> bool fn_isnan(T x) { return x != x; }
template <class T> T fn_where(bool condition, T x, T y) { return condition ? x : y; }

template <class T> T fn_div(T x, T y) {
  if constexpr (is_float<T>) return x / y;
  else return y == 0 ? 0 : x / y;
}

template <class T> T fn_fmod(T x, T y) {
  if constexpr (is_float<T>) return fmod(x, y);
  else return y == 0 ? 0 : x % y;
}

template <class T> T fn_mod(T x, T y) {
  T rest = fn_fmod(x, y);
  if constexpr (is_float<T>) if (rest == 0) return copysign(T(0), y);
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

template <class T> T fn_pow(T x, T y) {
  if constexpr (is_float<T>) return pow(x, y);
  else {
    if (y < 0 && fn_abs(x) != 1) return 0;
    u64 result = 1, base = x;
    for (u64 bits = fn_abs(y); bits; bits >>= 1, base *= base)
      if (bits & 1) result *= base;
    return result;
  }
}

// Within a few units in the last place wherever the result is not negligible.
constexpr float LOG2_E = 1.4426950408889634f;
inline float exp2_approx(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
inline float reciprocal(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
inline float quick_exp(float x) { return __expf(x); }
inline double quick_exp(double x) { return exp(x); }
inline float fn_sigmoid(float x) { return reciprocal(1.f + exp2_approx(x * -LOG2_E)); }
inline double fn_sigmoid(double x) { return 1 / (1 + exp(-x)); }

UNARY(relu, fn_max(x, T(0)))
BINARY(leaky_relu, x < 0 ? x * y : x)
BINARY(elu, x < 0 ? y * expm1(x) : x)
UNARY(silu, x * fn_sigmoid(x))
UNARY(softplus, fn_relu(x) + log1p(exp(-fabs(x))))
BINARY(logaddexp, x == y ? x + T(0.6931471805599453) : fn_max(x, y) + log1p(exp(-fabs(x - y))))
UNARY(gelu, T(0.5) * x * (1 + erf(x * T(0.7071067811865476))))
UNARY(gelu_tanh, x * fn_sigmoid(T(1.5957691216057308) * x * (1 + T(0.044715) * x * x)))

// Gradients take the activation's input x, and the gradient y at its result.
BINARY(relu_gradient, x > 0 ? y : T(0))
BINARY(sigmoid_gradient, y * fn_sigmoid(x) * fn_sigmoid(-x))
BINARY(tanh_gradient, 4 * fn_sigmoid_gradient(2 * x, y))
BINARY(softplus_gradient, y * fn_sigmoid(x))
BINARY(silu_gradient, y * fn_sigmoid(x) * (1 + x * fn_sigmoid(-x)))
BINARY(gelu_gradient, y * (T(0.5) * (1 + erf(x * T(0.7071067811865476))) + x * exp(x * x / -2) * T(0.3989422804014327)))
template <class T> T fn_leaky_relu_gradient(T x, T y, T slope) { return x > 0 ? y : y * slope; }
template <class T> T fn_elu_gradient(T x, T y, T alpha) { return x > 0 ? y : y * alpha * exp(x); }
template <class T> T fn_gelu_tanh_gradient(T x, T y) {
  T steepness = T(1.5957691216057308), inner = steepness * x * (1 + T(0.044715) * x * x);
  return y * fn_sigmoid(inner) + fn_sigmoid_gradient(inner, y) * x * steepness * (1 + T(3 * 0.044715) * x * x);
}
