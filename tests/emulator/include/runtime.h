// The interface between a compiled kernel's library and the emulator's runtime.
#pragma once

#pragma GCC visibility push(default)
namespace emulator {

using Word = unsigned long long;
constexpr unsigned WARP_SIZE = 32;

struct KernelInfo {
  void (*run_thread)(const void* params);
  Word params_bytes, max_threads;
  char *static_shared_begin, *static_shared_end;
};

enum class WarpOperation {
  sync,
  shuffle,
  shuffle_xor,
  shuffle_up,
  shuffle_down,
  ballot,
  match,
  ldmatrix,
  mma_sync
};

// Waits for the whole warp, and returns every lane's `value`. For a lane that does not exist that is all
// ones.
const Word* meet_warp(WarpOperation operation, unsigned mask, Word value);
unsigned lanes_that_brought(WarpOperation operation, unsigned mask, Word value, Word wanted);
void block_barrier();
void cluster_barrier();
void named_barrier(unsigned number, unsigned threads);

// Lets every other resident thread run.
void yield();
unsigned acquire_count(const unsigned* counter);
// Spinning is reported as a hang only if this goes uncalled for very long.
void note_progress();

void init_mbarrier(void* barrier, unsigned arrivals);
void arrive(void* barrier, unsigned expected_bytes);
bool wait_for_phase(const void* barrier, unsigned parity, bool may_give_up);
void load_bytes(void* shared, const void* global, unsigned bytes, void* barrier);
void prefetch_bytes(const void* global, unsigned bytes);

unsigned char* dynamic_shared();
void* map_shared_rank(const void* shared, unsigned rank);
void cp_async(void* shared, const void* global, unsigned bytes_read, unsigned size = 16);
void cp_async_commit();
void cp_async_wait(unsigned pending);

void ldmatrix(unsigned (&matrices)[4], const void* shared_row, bool transpose);
void mma_sync(float (&sum)[4], const unsigned (&a_then_b)[6], bool is_bfloat16);
void mma_sync_tf32(float (&sum)[4], const unsigned (&a_then_b)[6]);

float float16_to_float(unsigned short bits);
unsigned short to_float16(double x);
unsigned short to_bfloat16(double x);
void sincospi(double x, double* sine, double* cosine);

[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

}  // namespace emulator
#pragma GCC visibility pop
