// The ways in which a pass loads and stores one vector of each operand.
// Included inside an instruction set's namespace.
#include "floats.h"
#include "noise.h"
#include "masters.h"
#include "int8.h"

// Consecutive elements of each operand, in any mix of formats.
template <class L>
struct Consecutive {
  using Vec = typename L::Vec;
  const Format* format;
  char* const* at;
  int64_t i;
  typename L::Bits noise;

  Vec load(int op) const { return load_float<L>(format[op], at[op], i); }
  Vec load_weight() const { return format[kMaster] == kAbsent ? load(kParam) : load_master<L>(format, at, i); }

  void store(int op, Vec value) const { store_float<L>(format[op], at[op], i, value, to_nearest<L>(value)); }

  // bfloat16 is rounded stochastically: to nearest, a moment times 0.999 would never change.
  Vec store_moment(int op, Vec value) const {
    return store_float<L>(format[op], at[op], i, value, nudge_for(op, noise));
  }

  // Returns it as it is stored.
  ALWAYS_INLINE Vec store_weight(Vec value, bool stochastic, Vec salt) const {
    if (format[kMaster] != kAbsent) {
      store_master<L>(format, at, i, without_payload<L>(value));
      return typename L::Floats(value);
    }
    if (rarely(!stochastic)) return store_float<L>(format[kParam], at[kParam], i, value, to_nearest<L>(value));
    const auto nudge = weight_nudge<L>(noise, salt);
    if (format[kParam] != kFloat16) return store_float<L>(format[kParam], at[kParam], i, value, nudge);
    const auto half = to_some_half<L>(value, nudge);
    L::store_half(at[kParam] + 2 * i, half);
    return half;
  }
};

// The even or the odd elements of bfloat16 operands, held two to a 32-bit lane. This needs no shuffles,
// and no care for NaN: one that came from bfloat16 or from 8 bits has no low bits that could carry.
template <class L>
struct Alternate {
  using Vec = typename L::Vec;
  using Bits = typename L::Bits;
  char* const* at;
  int64_t i;
  bool is_odd;
  Bits noise;
  Bits* evens;  // by operand. They wait there, and are written with the odd ones.

  Vec load(int op) const {
    const Bits pairs = read<Bits>(at[op] + 2 * i);
    return as_floats<L>(is_odd ? pairs & kHighHalf : pairs << 16);
  }
  Vec load_weight() const { return load(kParam); }

  void store(int op, Vec value) const { store_nudged(op, value, to_nearest<L>(value)); }
  Vec store_moment(int op, Vec value) const { return store_nudged(op, value, nudge_for(op, noise)); }
  Vec store_weight(Vec value, bool stochastic, Vec salt) const {
    const Bits nudge = rarely(!stochastic) ? to_nearest<L>(value) : weight_nudge<L>(noise, salt);
    return store_nudged(kParam, value, nudge);
  }

 private:
  Vec store_nudged(int op, Vec value, Bits nudge) const {
    const Bits bits = as_bits<L>(value) + nudge;
    if (is_odd) {
      write(at[op] + 2 * i, L::high_halves(evens[op], bits));
    } else {
      evens[op] = bits;
    }
    return as_floats<L>(bits & kHighHalf);
  }
};

// One vector of a block. Its moments are 8-bit: their codes come widened, and they are stored by the block.
template <class L, class Io>
struct InBlock : Io {
  const Widened<kBlock>* widened;  // by moment
  int offset;                      // into those
  uint8_t* const* scales;          // by operand
  uint64_t block;

  typename L::Vec load(int op) const {
    if (op == kGrad) return Io::load(op);
    return decoded<L>(widened[op - kState0].halves + offset, scales[op][block]);
  }

  void store_moment(int, typename L::Vec) const {}
};

constexpr int64_t kShortRun = 64;  // below this, finding each run costs more than gathering it

template <class Word, bool kGather>
void copy_words(char* tile, char* element, int64_t stride, int64_t count) {
  for (int64_t i = 0; i < count; ++i, tile += sizeof(Word), element += stride * int64_t(sizeof(Word))) {
    write(kGather ? tile : element, read<Word>(kGather ? element : tile));
  }
}

// Between strided elements of `size` bytes and a contiguous tile.
template <bool kGather>
void copy_elements(char* tile, char* first, int64_t size, int64_t stride, int64_t count) {
  if (stride == 1 && count >= kShortRun) return void(std::memcpy(kGather ? tile : first, kGather ? first : tile, count * size));
  const auto copy = size == 1   ? copy_words<uint8_t, kGather>
                    : size == 2 ? copy_words<uint16_t, kGather>
                    : size == 4 ? copy_words<uint32_t, kGather>
                                : copy_words<uint64_t, kGather>;
  copy(tile, first, stride, count);
}
