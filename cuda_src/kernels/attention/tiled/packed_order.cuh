// The order of packed sequences' work tiles. Only the device knows their lengths, so sequences.cu writes it.
//
// The sequences are sorted from longest to shortest, so the last work tiles are short, and the CTAs finish at
// about the same time. Each sequence's heads are cut into sections whose K and V fit in L2, as in
// schedule.cuh. The shortest sequences, as many as fit in L2 together, form one final section, in which the
// longest work tiles come first.
#pragma once
#include "blocks/attention_sequences.cuh"

namespace ck::attention {

// Each thread of a CTA ranks one sequence. A call with more sequences is not ordered: each is then a small
// part of the work, so their order matters little.
constexpr int MAX_ORDERED_SEQUENCES = 512;

struct alignas(16) OrderedTile {
  int head;
  SequenceTile<int> at;
  u32 work_tiles;  // in the whole call. Entries past the last work tile have only this field.
};

struct PackedOrder {
  OrderedTile* tiles;  // or null
  int capacity;
  int heads, group, block_m;
  // The most keys, summed over KV heads, in an ordinary section and in a final one.
  int section_keys, final_keys;
  int final_tiles;  // a sequence's last section takes enough heads to have about this many work tiles
  int is_windowed;  // whether a sequence's later tiles see fewer keys, as under a causal mask

  // The whole CTA calls this, and each thread writes one entry. Thread i has the lengths of sequence i.
  CK_DEVICE void write(int count, int q_len, int kv_len) const {
    struct alignas(8) Size {
      int tiles, keys;
    };
    struct Sorted {
      Size size;
      int sequence, first_tile;
    };
    __shared__ Size sizes[MAX_ORDERED_SEQUENCES];
    __shared__ Sorted sorted[MAX_ORDERED_SEQUENCES];
    __shared__ int first_final;

    const int i = threadIdx.x;
    const Size mine = {(q_len + block_m - 1) / block_m, q_len > 0 ? max(kv_len, 0) : 0};
    sizes[i] = mine;
    if (i == 0) first_final = count;
    __syncthreads();  // every size must be stored before any thread ranks its own
    if (i < count) {
      int rank = 0, first_tile = 0, keys_from_here = 0;
#pragma unroll 4
      for (int j = 0; j < count; ++j) {
        const Size other = sizes[j];
        const bool is_ahead = other.keys + (j < i) > mine.keys;
        rank += is_ahead, first_tile += is_ahead ? other.tiles : 0,
            keys_from_here += is_ahead ? 0 : other.keys;
      }
      sorted[rank] = {mine, i, first_tile};
      if (keys_from_here <= final_keys / (heads / group)) atomicMin(&first_final, rank);
    }
    __syncthreads();  // every sequence must be ranked before any thread searches them

    const int index = blockIdx.x * blockDim.x + i, row_tile = index / heads;
    const int work_tiles = (sorted[count - 1].first_tile + sorted[count - 1].size.tiles) * heads;
    if (index >= work_tiles) {
      if (index < capacity) tiles[index] = {0, {0, 0}, u32(work_tiles)};
      return;
    }
    const int rank = last_where(count, [&](int r) { return sorted[r].first_tile <= row_tile; });
    const Sorted own = sorted[rank];
    int place = index, head = index % heads, tile = row_tile - own.first_tile;
    if (rank < first_final) {
      const auto heads_within = [&](int keys) {
        return min(max(keys / own.size.keys, 1), heads / group) * group;
      };
      const int width = heads_within(section_keys), inside = index - own.first_tile * heads;
      const int final_width = min(max(heads_within(final_keys), final_tiles / own.size.tiles), heads);
      const int first_head = min(inside / own.size.tiles, heads - final_width) / width * width;
      const int section_heads = first_head + width > heads - final_width ? heads - first_head : width;
      const int in_section = inside - first_head * own.size.tiles;
      head = first_head + in_section % section_heads, tile = in_section / section_heads;
    } else if (is_windowed) {
      // The final section is sorted by how many keys a tile sees. Ties go to the sequence of lower rank.
      const int keys = own.size.keys - tile * block_m;
      int ahead = sorted[first_final].first_tile;
      for (int r = first_final; r < count; ++r) {
        const Size other = sorted[r].size;
        ahead += min(max(other.keys + (r < rank) - keys + block_m - 1, 0) / block_m, other.tiles);
      }
      place = ahead * heads + head;
    }
    tiles[place] = {head, {own.sequence, tile}, u32(work_tiles)};
  }
};

}  // namespace ck::attention
