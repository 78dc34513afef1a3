// Storage types, and vectors of them. No header is included, which keeps compiling quick.

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

struct f16 {
  u16 bits;
  f16() = default;
  explicit f16(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  static f16 from_bits(u16 bits) { f16 x; x.bits = bits; return x; }
  operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct bf16 {
  u16 bits;
  bf16() = default;
  explicit bf16(float x) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
#else
    u32 wide = __float_as_uint(x);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  static bf16 from_bits(u16 bits) { bf16 x; x.bits = bits; return x; }
  operator float() const { return __uint_as_float(u32(bits) << 16); }
};

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define EACH(i, count) UNROLL for (int i = 0; i < (count); ++i)
#define INF __int_as_float(0x7f800000)

constexpr int ceil_div(int number, int divisor) { return (number + divisor - 1) / divisor; }

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T lane[N];
};

template <class T, int N, class Stored>
void load(T (&to)[N], const Stored* from) {
  Vector<Stored, N> vector = *reinterpret_cast<const Vector<Stored, N>*>(from);
  EACH(i, N) to[i] = T(vector.lane[i]);
}

template <class T, int N, class Stored, class Index>
void load(T (&to)[N], const Stored* from, Index stride) {
  EACH(i, N) to[i] = T(from[i * stride]);
}

template <class T, int N, class Stored>
void store(const T (&from)[N], Stored* to) {
  Vector<Stored, N> vector;
  EACH(i, N) vector.lane[i] = Stored(from[i]);
  *reinterpret_cast<Vector<Stored, N>*>(to) = vector;
}

template <class T, int N, class Stored, class Index>
void store(const T (&from)[N], Stored* to, Index stride) {
  EACH(i, N) to[i * stride] = Stored(from[i]);
}

// Programmatic dependent launch: lets the next kernel start, and load its weights, before this one ends.
inline void admit_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the results of the previous kernel, and so of all before that.
inline void await_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  admit_successor();
}

// How many of the `blocks` that share `rows` evenly it takes to cover the live ones. Floats are quicker
// than a division, and a block too many does no harm. There is always one, to await the kernel ahead.
inline u32 live_blocks(u32 blocks, const int* live_rows, float rows) {
  return live_rows ? min(blocks, u32(__fdividef(blocks * 1.00001f * *live_rows, rows)) + 1) : blocks;
}

// An index that was out of range. The host hears of it as the thread ends: a store any sooner would
// keep the loads on either side of it from being in flight together.
struct Fault {
  i64* const report;
  i64 index = 0, size = -1;

  bool unless(bool is_valid, i64 given, i64 limit) {
    index = is_valid ? index : given, size = is_valid ? size : limit;
    return is_valid;
  }
  ~Fault() { if (size >= 0) report[0] = 1, report[1] = index, report[2] = size; }
};

// Resolves an index that may count from the end. One that is out of range is a `fault`, and
// becomes 0, so that nothing is read or written out of bounds.
inline i64 checked_index(i64 index, i64 size, Fault& fault) {
  const i64 resolved = index < 0 ? index + size : index;
  return fault.unless(u64(resolved) < u64(size), index, size) ? resolved : 0;
}

// The same for an index that must be `least` or more. One that is out of range becomes `least`.
inline i64 checked_index(i64 index, i64 size, i64 least, Fault& fault) {
  return fault.unless(index >= least && index < size, index, size) ? index : least;
}

// Starts bringing weights into L2, which needs nothing from the kernel ahead.
inline void prefetch(const void* weights, u32 bytes) {
  for (u64 at = (u64(blockIdx.x) * blockDim.x + threadIdx.x) * 128; at < bytes; at += u64(gridDim.x) * blockDim.x * 128)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(weights) + at));
}
