// Where attention for one query finds its keys, or its values.
//
// A thread first takes `of` one head, at its own eight columns. `locate` is apart from `load`, so that
// the slots of several keys are on their way before the first is needed.

template <class T>
Vector<T, 8> eight_at(const T* first, bool present) {
  return present ? *reinterpret_cast<const Vector<T, 8>*>(first) : Vector<T, 8>{};
}

template <class T>
struct StoredRows {
  Heads<const T> heads;

  struct Own {
    const T* first;
    i64 pitch;
    bool present;

    int locate(int key, bool wanted) const { return key; }
    Vector<T, 8> load(int key, int, bool wanted) const { return eight_at(first + key * pitch, present && wanted); }
  };

  Own of(int batch, int head, int column, bool present) const {
    return {heads.at(batch, head, 0) + column, heads.row_stride, present};
  }

  // All rows but the newest are final, and can be on their way to L2 while the kernel ahead runs.
  void prefetch(int batch, int head, int key, int column) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(heads.at(batch, head, key) + column));
  }
};

// Each row's `past` tokens lie in any `slots` of a pool, up to its start. Its new token comes there, and then zeros.
template <class T, class Start, class Slot, class New>
struct PagedRows {
  const T* pool;
  int slots, past, pitch, width;
  Start start_of;
  Slot slot_of;
  New fetch_new;

  struct Own {
    const PagedRows& all;
    const T* first;
    int batch, start, stored;
    Vector<T, 8> newest = {};

    // Any large number, such as autotuning's noise, stands for the last slot.
    int locate(int key, bool wanted) const { return wanted && key < stored ? min(all.slot_of(batch, key), u32(all.slots - 1)) : -1; }

    Vector<T, 8> load(int key, int slot, bool wanted) const {
      const Vector<T, 8> row = eight_at(first + i64(slot) * all.pitch, slot >= 0);
      return wanted && key == start ? newest : row;
    }
  };

  Own of(int batch, int head, int column, bool present) const {
    const int start = start_of(batch);
    Own own{*this, pool + head * width + column, batch, start, present ? min(start, past) : 0};
    if (present) fetch_new(batch, head, column, own.newest.lane);
    return own;
  }

  void prefetch(int, int, int, int) const {}  // the slots are not known yet
};

template <class T, class Start, class Slot, class New>
PagedRows<T, Start, Slot, New> paged_rows(const T* pool, int slots, int past, int pitch, int width, Start start, Slot slot, New fetch) {
  return {pool, slots, past, pitch, width, start, slot, fetch};
}
