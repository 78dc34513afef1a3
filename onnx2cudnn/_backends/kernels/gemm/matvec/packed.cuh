// Weights of a few bits, which are expanded in registers.
//
// Each BLOCK has a scale, and a zero point that is ZERO unless `zeros` are given.
template <class T, int BITS, int BLOCK, int ZERO, class Scale, class Zero, bool HAS_ZEROS>
struct PackedWeights {
  static constexpr int LANE = 128 / BITS, IN_PART = 16 / sizeof(T), PARTS = LANE / IN_PART;
  static constexpr bool IN_HALF_PAIRS = BITS == 4 && is_same<T, f16> && sizeof(Zero) == 1;
  struct Terms {
    Fragment codes;
    Scale scale;
    Zero zero;
  };
  const u8* data;
  const Scale* scales;
  const Zero* zeros;
  int phase = 0;  // the terms since the block's start

  void advance(i64 terms) {
    data += terms * BITS / 8, scales += terms / BLOCK, zeros += terms / BLOCK, phase = terms % BLOCK;
  }

  Terms fetch(int term) const {
    u32 block = u32(phase + term) / BLOCK;
    return {stream_in(data + term / (8 / BITS)), scales[block], HAS_ZEROS ? zeros[block] : Zero(ZERO)};
  }

  static Fragment part(const Terms& terms, int index) {
    if constexpr (IN_HALF_PAIRS) {
      return in_half_pairs(terms.codes.lane[index], terms.scale, from_code(terms.zero));
    } else {
      float weights[IN_PART], offset = ROUNDER + float(terms.zero);
      EACH(i, IN_PART) {
        int bit = (index * IN_PART + i) * BITS;
        float code = __int_as_float(__float_as_int(ROUNDER) | terms.codes.lane[bit / 32] >> bit % 32 & (1 << BITS) - 1);
        weights[i] = (sizeof(Zero) == 1 ? code - offset : code - ROUNDER - float(terms.zero)) * float(terms.scale);
      }
      Fragment f;
      EACH(i, 4) {
        if constexpr (IN_PART == 4) f.lane[i] = __float_as_uint(weights[i]);
        else f.lane[i] = pack(T(), weights[2 * i], weights[2 * i + 1]);
      }
      return f;
    }
  }

  // One mask takes a code from each half of a word, so the pairs are terms 0 and 4, 1 and 5, and so
  // on. As the low bits of 1024.0, a byte's codes are exactly 1024 + first and 1024 + 16 * second.
  static Fragment in_half_pairs(u32 word, float scale, float zero) {
    auto twice = [](float x) { return pack(f16(), x, x); };
    const u32 factors[2] = {twice(1), twice(1.f / 16)}, offsets[2] = {twice(-1024 - zero), twice(-64 - zero)};
    const u32 scales = twice(scale);
    Fragment f;
    EACH(i, 4) {
      u32& pair = f.lane[i];
      asm("lop3.b32 %0, %1, %2, 0x64006400, 0xea;" : "=r"(pair) : "r"(word >> i / 2 * 8), "r"(0x000f000f << i % 2 * 4));
      asm("fma.rn.f16x2 %0, %0, %1, %2; mul.f16x2 %0, %0, %3;"
          : "+&r"(pair) : "r"(factors[i % 2]), "r"(offsets[i % 2]), "r"(scales));
    }
    return f;
  }

  static Fragment reordered(const Fragment& inputs) {
    if constexpr (!IN_HALF_PAIRS) return inputs;
    Fragment f;
    EACH(i, 4) f.lane[i] = __byte_perm(inputs.lane[i / 2], inputs.lane[i / 2 + 2], i % 2 ? 0x7632 : 0x5410);
    return f;
  }
};
