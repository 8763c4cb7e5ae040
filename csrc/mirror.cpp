// Completes a symmetric product. torch's copy of a transposed slice takes several times as long.
#include "launch.h"

namespace fused_optim {
namespace {

constexpr int64_t kSquare = 4;

// Transposes in two rounds of interleaving, each of which a compiler turns into one shuffle for a row.
template <class Word>
inline void mirror_square(const Word* from, Word* to, int64_t side) {
  typedef Word Row __attribute__((vector_size(kSquare * sizeof(Word))));
  Row a, b, c, d;
  for (auto [row, i] : {std::pair{&a, 0}, {&b, 1}, {&c, 2}, {&d, 3}}) std::memcpy(row, from + i * side, sizeof a);
  const Row ab = {a[0], b[0], a[1], b[1]}, cd = {c[0], d[0], c[1], d[1]};
  const Row ab_end = {a[2], b[2], a[3], b[3]}, cd_end = {c[2], d[2], c[3], d[3]};
  const Row columns[] = {{ab[0], ab[1], cd[0], cd[1]},
                         {ab[2], ab[3], cd[2], cd[3]},
                         {ab_end[0], ab_end[1], cd_end[0], cd_end[1]},
                         {ab_end[2], ab_end[3], cd_end[2], cd_end[3]}};
  for (int i = 0; i < kSquare; ++i) std::memcpy(to + i * side, &columns[i], sizeof a);
}

template <class Word>
void mirror_words(Word* matrix, int64_t side, int64_t begin, int64_t end) {
  const int64_t whole = begin + (end - begin) / kSquare * kSquare;
  for (int64_t column = 0; column < begin; column += kSquare) {
    for (int64_t row = begin; row < whole; row += kSquare) {
      mirror_square(matrix + row * side + column, matrix + column * side + row, side);
    }
  }
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t column = row < whole ? begin : 0; column < row; ++column) {
      matrix[column * side + row] = matrix[row * side + column];
    }
  }
}

}  // namespace

void mirror_band(void* matrix, int64_t side, int64_t element_size, int64_t band) {
  static_assert(kBand % kSquare == 0);
  const int64_t begin = band * kBand, end = std::min(begin + kBand, side);
  if (element_size == 2) return mirror_words(static_cast<uint16_t*>(matrix), side, begin, end);
  if (element_size == 4) return mirror_words(static_cast<uint32_t*>(matrix), side, begin, end);
  mirror_words(static_cast<uint64_t*>(matrix), side, begin, end);
}

}  // namespace fused_optim
