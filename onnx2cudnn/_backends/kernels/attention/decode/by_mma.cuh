// Walks one query's keys on tensor cores. Warps take TILE keys in turn, straight from memory into
// the registers of an MMA, for up to eight heads that share them.
//
//     scores  = queries x keys'       a quad holds one head's row, and loads one key of each eight
//     result' = values' x weights'    the scores already lie as this takes its weights
//
// The order of a sum's terms is free, and so is that of the result's columns. Both are chosen so
// that each thread loads 16 bytes at a time.

template <class Form, class T, class Keys, class Values, class Mod>
void walk(WarpParts<Form>& warps, Heads<const T> q, const Keys& k, const Values& v, const Mod& mod, const Share& share) {
  constexpr int TILE = Form::TILE, OCTETS = TILE / 8, HEADS = Form::HEADS;
  constexpr int KEY_LOADS = ceil_div(Form::KEY_WIDTH, 32), VALUE_LOADS = ceil_div(Form::VALUE_WIDTH, 64);
  using Words = Vector<u32, 4>;
  auto words = [](const Vector<T, 8>& eight) { return *reinterpret_cast<const Words*>(&eight); };

  const auto [batch, first_head, key_head, begin, end] = share;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, quad = lane / 4, member = lane % 4;
  const int head = first_head + min(quad, HEADS - 1);

  Words query[KEY_LOADS];
  typename Keys::Own keys[KEY_LOADS];
  typename Values::Own values[VALUE_LOADS];
  EACH(i, KEY_LOADS) {
    const int column = i * 32 + member * 8;
    query[i] = words(eight_at(q.at(batch, head, 0) + column, column < Form::KEY_WIDTH));
    keys[i] = k.of(batch, key_head, column, column < Form::KEY_WIDTH);
  }
  EACH(i, VALUE_LOADS) values[i] = v.of(batch, key_head, i * 64 + quad * 8, i * 64 + quad * 8 < Form::VALUE_WIDTH);

  // Each lane locates one key, a tile ahead.
  int key_place, value_place;
  auto locate = [&](int key) {
    key_place = keys[0].locate(key, key < share.end), value_place = values[0].locate(key, key < share.end);
  };
  locate(begin + warp * TILE + lane);

  OnlineSoftmax softmax;
  float acc[VALUE_LOADS][4][4] = {};
  NO_UNROLL for (int start = begin + warp * TILE; start < end; start += Form::WARPS * TILE) {
    // Load.
    Words key_rows[OCTETS][KEY_LOADS], value_rows[OCTETS * 2][VALUE_LOADS];
    float masks[OCTETS * 2];
    EACH(octet, OCTETS) {
      const int own = octet * 8 + quad, place = __shfl_sync(~0u, key_place, own);
      EACH(i, KEY_LOADS) key_rows[octet][i] = words(keys[i].load(start + own, place, start + own < end));
    }
    EACH(j, OCTETS * 2) {
      const int own = j / 2 * 8 + member * 2 + j % 2, place = __shfl_sync(~0u, value_place, own);
      EACH(i, VALUE_LOADS) value_rows[j][i] = words(values[i].load(start + own, place, start + own < end));
      masks[j] = mod.mask_at(batch, head, 0, min(start + own, end - 1));
    }
    locate(start + Form::WARPS * TILE + lane);

    // Score.
    float scores[OCTETS * 2], new_max = softmax.row_max;
    EACH(octet, OCTETS) {
      float products[4] = {};
      EACH(i, KEY_LOADS) EACH(step, 2) {
        const u32 a[4] = {query[i].lane[step * 2], 0, query[i].lane[step * 2 + 1], 0};
        mma_sync(T(), products, a, key_rows[octet][i].lane[step * 2], key_rows[octet][i].lane[step * 2 + 1]);
      }
      EACH(i, 2) {
        const int j = octet * 2 + i;
        scores[j] = start + octet * 8 + member * 2 + i < end ? mod.scaled(products[i]) + masks[j] : -INF;
        new_max = fmaxf(new_max, scores[j]);
      }
    }

    // Weigh. A thread's accumulators belong to the heads of quads `member * 2` and the next.
    const float own_correction = softmax.rescale(max_across_lanes(new_max));
    EACH(parity, 2) {
      const float correction = __shfl_sync(~0u, own_correction, member * 8 + parity * 4);
      EACH(i, VALUE_LOADS) EACH(word, 4) EACH(half, 2) acc[i][word][half * 2 + parity] *= correction;
    }
    EACH(j, OCTETS * 2) scores[j] = softmax.add(scores[j]);
    EACH(step, TILE / 16) EACH(i, VALUE_LOADS) EACH(word, 4) {
      const int j = step * 4;
      u32 a[4];
      EACH(n, 4)
        a[n] = __byte_perm(value_rows[j + n / 2 * 2][i].lane[word], value_rows[j + n / 2 * 2 + 1][i].lane[word], n % 2 ? 0x7632 : 0x5410);
      mma_sync(T(), acc[i][word], a, pack(T(), scores[j], scores[j + 1]), pack(T(), scores[j + 2], scores[j + 3]));
    }
  }

  softmax = softmax.across_quad();
  if (member == 0 && quad < HEADS) warps.set(warp, quad, softmax);
  EACH(parity, 2) EACH(i, VALUE_LOADS) if (member * 2 + parity < HEADS && i * 64 + quad * 8 < Form::VALUE_WIDTH)
    EACH(n, 8) warps.acc[warp][member * 2 + parity][i * 64 + quad * 8 + n] = acc[i][n / 2][n % 2 * 2 + parity];
}
