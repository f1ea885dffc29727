// A matrix in shared memory, swizzled so that neither cp.async nor the loads of fragments meet bank
// conflicts.
#pragma once
#include "sm80/cp_async.cuh"
#include "sm80/gemm.cuh"

namespace ck::sm80 {

// The axis of an operand that is contiguous in shared memory.
enum class Major { K, MN };

// The tile is stored as consecutive slabs of columns. Within a slab, the 16-byte chunks of each row are
// permuted by XOR with a function of the row. A warp that starts at a column that is known only at run time
// must start at a multiple of ALIGNED_COLUMNS, or else of its own width.
template <class T, int ROWS, int COLUMNS, int ALIGNED_COLUMNS = COLUMNS>
struct alignas(16) SharedTile {
  static constexpr int ITEM = sizeof(T), ROW_BYTES = COLUMNS * ITEM;
  static constexpr int SLAB_ROW_BYTES = ALIGNED_COLUMNS * ITEM % 128 == 0  ? 128
                                        : ALIGNED_COLUMNS * ITEM % 64 == 0 ? 64
                                                                           : 32;
  static constexpr int SLABS = ROW_BYTES / SLAB_ROW_BYTES, SLAB_BYTES = ROWS * SLAB_ROW_BYTES;
  static_assert(ROWS % 8 == 0 && ALIGNED_COLUMNS % 16 == 0);

  u8 bytes[ROWS * ROW_BYTES];

  // The offset of a row's byte.
  static CK_DEVICE u32 offset(u32 row, u32 byte) {
    return byte / SLAB_ROW_BYTES * SLAB_BYTES + row * SLAB_ROW_BYTES + (byte % SLAB_ROW_BYTES ^ swizzle(row));
  }

  // The address that lies a constant number of rows and bytes after an offset. Neither may carry a bit.
  CK_DEVICE u8* at(u32 from, u32 rows, u32 row_bytes) const {
    // The last addition folds into the instruction. If the compiler could see how the address before it is
    // made, it would reorder the terms, and keep each sum in a register of its own.
    return ptx::opaque_shared(bytes + (from ^ row_bytes % SLAB_ROW_BYTES ^ swizzle(rows))) +
           (row_bytes / SLAB_ROW_BYTES * SLAB_BYTES + rows * SLAB_ROW_BYTES);
  }

  // THREADS threads start to copy `rows` rows of `row_bytes` bytes, and fill the rest of the tile with zeros.
  // Only if IS_RAGGED may a row end within a chunk.
  template <int THREADS, bool IS_RAGGED = false>
  CK_DEVICE void copy_async(int thread, const u8* first_row, i64 row_stride, int rows, int row_bytes) {
    constexpr int LANES = SLAB_ROW_BYTES / 16, AT_ONCE = THREADS / LANES;
    constexpr int ROW_STEP = AT_ONCE < ROWS ? AT_ONCE : ROWS, BYTE_STEP = AT_ONCE / ROW_STEP * SLAB_ROW_BYTES;
    static_assert(ROWS % ROW_STEP == 0 && AT_ONCE % ROW_STEP == 0);
    const int row = u32(thread) / LANES % ROW_STEP;
    const int byte = u32(thread) / LANES / ROW_STEP * SLAB_ROW_BYTES + u32(thread) % LANES * 16;
    const u32 to = offset(row, byte);
    const u8* from = first_row + row * row_stride + byte;
    unrolled<ROWS / ROW_STEP>([&](int i) {
      unrolled<(ROW_BYTES + BYTE_STEP - 1) / BYTE_STEP>([&](int j) {
        if (ROW_BYTES % BYTE_STEP != 0 && byte + j * BYTE_STEP >= ROW_BYTES) return;
        u8* const chunk = at(to, i * ROW_STEP, j * BYTE_STEP);
        const bool exists = (i * ROW_STEP < rows - row) & (j * BYTE_STEP < row_bytes - byte);
        if constexpr (IS_RAGGED) {
          ptx::cp_async_prefix(chunk, from + j * BYTE_STEP,
                               exists ? min(row_bytes - byte - j * BYTE_STEP, 16) : 0);
        } else {
          ptx::cp_async_or_zero(chunk, from + j * BYTE_STEP, exists);
        }
      });
      from += ROW_STEP * row_stride;
    });
  }

  // A warp starts to copy COUNT rows that lie anywhere, to row `first`, a multiple of COUNT. Lane i supplies
  // the address of the i-th, or null for zeros. It copies SLAB_COUNT slabs, and fills with zeros from
  // `row_bytes` on.
  template <int COUNT, int SLAB_COUNT = SLABS>
  CK_DEVICE void gather_async(int lane, int first, const u8* my_row, int row_bytes, int first_slab = 0) {
    constexpr int LANES = SLAB_ROW_BYTES / 16, AT_ONCE = 32 / LANES;
    static_assert(COUNT % AT_ONCE == 0 && 32 % COUNT == 0);
    const int my_byte = lane % LANES * 16;
    const u32 to = offset(first + lane / LANES, my_byte);
    unrolled<COUNT / AT_ONCE>([&](int i) {
      const u64 row = __shfl_sync(ALL_LANES, reinterpret_cast<u64>(my_row), AT_ONCE * i + lane / LANES);
      const int bytes_left = row ? row_bytes - my_byte : 0;
      unrolled<SLAB_COUNT>([&](int slab) {
        const int byte = SLAB_ROW_BYTES * (first_slab + slab);
        ptx::cp_async_or_zero(at(to, AT_ONCE * i, byte), reinterpret_cast<const u8*>(row) + my_byte + byte,
                              byte < bytes_left);
      });
    });
  }

  // The part of the tile from (row, column) on, as an operand of `gemm`.
  template <Major MAJOR>
  CK_DEVICE auto as_a(int lane, int row = 0, int column = 0) const {
    return operand<MAJOR, false>(lane, row, column);
  }
  template <Major MAJOR>
  CK_DEVICE auto as_b(int lane, int row = 0, int column = 0) const {
    return operand<MAJOR, true>(lane, row, column);
  }

  // One warp rounds an accumulator to T, and writes it from (row, column) on.
  template <int N, int WARP_ROWS>
  CK_DEVICE void store(const Accumulator<N, WARP_ROWS>& x, int lane, int row, int column) {
    const u32 mine = offset(row + u32(lane) / 4, (column + u32(lane) % 4 * 2) * ITEM);
    unrolled<N * WARP_ROWS / 64>([&](int j) {
      u8* const to = at(mine, 8 * x.row_of(2 * j), x.column_of(2 * j) * ITEM);
      if constexpr (ITEM == 2) {
        *reinterpret_cast<u32*>(to) = narrow_pair<T>(x[2 * j], x[2 * j + 1]);
      } else {
        *reinterpret_cast<float2*>(to) = make_float2(x[2 * j], x[2 * j + 1]);
      }
    });
  }

 private:
  // For 16-bit types, the same chunk of eight rows covers all banks. For float32, the same 32 bytes of four
  // rows do, whether the rows are neighbours (K-major) or every other one (MN-major).
  static CK_DEVICE constexpr u32 swizzle(u32 row) {
    if (ITEM == 2) return row % 8 / (128 / SLAB_ROW_BYTES) * 16;
    return (SLAB_ROW_BYTES == 128 ? row % 4 ^ row / 4 % 2 : row / 2 % 2) * 32;
  }

  template <Major MAJOR, bool IS_B>
  CK_DEVICE auto operand(u32 lane, int row, int column) const {
    constexpr bool TRANSPOSED = MAJOR == Major::MN;
    // Where each of a fragment's four matrices starts in the tile.
    const auto row_of = [](u32 matrix) { return 8 * (IS_B == TRANSPOSED ? matrix % 2 : matrix / 2); };
    const auto column_of = [](u32 matrix) { return 8 * (IS_B == TRANSPOSED ? matrix / 2 : matrix % 2); };
    const u32 mine = ITEM == 2
                         ? offset(row + row_of(lane / 8) + lane % 8, (column + column_of(lane / 8)) * ITEM)
                     : TRANSPOSED ? offset(row + lane % 4 * 2, (column + lane / 4) * ITEM)
                                  : offset(row + lane / 4, (column + lane % 4 * 2) * ITEM);
    return [=, this](int mn, int k) {
      const auto address = [&](int rows, int columns) {
        return at(mine, rows + (TRANSPOSED ? k : mn), (columns + (TRANSPOSED ? mn : k)) * ITEM);
      };
      Fragment<T> fragment;
      if constexpr (ITEM == 2) {
        fragment.pairs = ptx::ldmatrix<TRANSPOSED>(address(0, 0));
      } else {
        // ldmatrix cannot transpose 32-bit values, and would give a K-major operand another order of k.
        unrolled<4>([&](int i) {
          const auto value = [&](int e) {
            return *reinterpret_cast<const float*>(address(row_of(i) + e, column_of(i)));
          };
          const float2 pair = TRANSPOSED ? make_float2(value(0), value(1))
                                         : *reinterpret_cast<const float2*>(address(row_of(i), column_of(i)));
          fragment.values[i][0] = pair.x, fragment.values[i][1] = pair.y;
        });
      }
      return fragment;
    };
  }
};

}  // namespace ck::sm80
