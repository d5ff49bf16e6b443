// Inline assembly, all of which is here and in ptx_*.cuh: one instruction a function, named for it.
#pragma once

#include "types.cuh"

namespace ptx {

// A byte address in the block's shared memory.
using SharedAddress = unsigned;

// Whether a vector passes through L1, as smaller pieces always do. One that does not is fetched
// apart from any neighbour that lands in another line of shared memory, even if they share a
// sector. So scattered vectors take `all_levels`, or their traffic from L2 would double.
enum class Cache { all_levels, global };

// clang-format off
#define CP_ASYNC_ASM(COPY)                                                                    \
  asm volatile("{ .reg .pred skip; setp.eq.u32 skip, %2, 0;\n" COPY "; }" ::"r"(destination), \
               "l"(source), "r"(unsigned(wanted)), "n"(BYTES) : "memory")

#define CP_ASYNC(PREDICATE, SIZE)                                                             \
  if constexpr (BYTES < 16) {                                                                 \
    CP_ASYNC_ASM(PREDICATE "cp.async.ca.shared.global [%0], [%1], " SIZE);                    \
  } else if constexpr (CACHE == Cache::all_levels) {                                          \
    CP_ASYNC_ASM(PREDICATE "cp.async.ca.shared.global.L2::128B [%0], [%1], " SIZE);           \
  } else {                                                                                    \
    CP_ASYNC_ASM(PREDICATE "cp.async.cg.shared.global.L2::128B [%0], [%1], " SIZE);           \
  }
// clang-format on

// Starts a copy from global to shared memory. Unless `wanted`, it writes zeros and reads nothing.
template <int BYTES, Cache CACHE = Cache::global>
__device__ void cp_async(SharedAddress destination, const void* source, bool wanted) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16);
  CP_ASYNC("", "%3, skip");
}

// A whole vector. Unless `wanted`, this writes nothing.
template <Cache CACHE = Cache::global>
__device__ void cp_async_if(bool wanted, SharedAddress destination, const void* source) {
  constexpr int BYTES = 16;
  CP_ASYNC("@!skip ", "%3");
}

__device__ inline void st_shared_if(bool wanted, SharedAddress destination, uint4 words) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0;\n"
      "@wanted st.shared.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"r"(destination),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w), "r"(unsigned(wanted))
      : "memory");
}

__device__ inline void cp_async_commit_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups of copies but the newest PENDING.
template <int PENDING>
__device__ void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads four matrices of 8 rows by 16 bytes. Lane l names row l % 8 of matrix l / 8, and gets word
// l % 4 of row l / 4 of each matrix.
__device__ inline void ldmatrix_x4(unsigned (&words)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

// The same, with each matrix of 8 by 8 16-bit elements transposed.
__device__ inline void ldmatrix_x4_trans(unsigned (&words)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

// Each mma adds a 16 x k by k x 8 product to `acc`. Lane l holds rows l / 4 and l / 4 + 8 of
// columns 2 * (l % 4) and the next, in that order of nesting.

__device__ inline void mma_m16n8k8_f16(float (&acc)[4], unsigned a0, unsigned a1, unsigned b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a0), "r"(a1), "r"(b));
}

__device__ inline void mma_m16n8k8_bf16(float (&acc)[4], unsigned a0, unsigned a1, unsigned b) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a0), "r"(a1), "r"(b));
}

__device__ inline void mma_m16n8k16_f16(float (&acc)[4], const unsigned (&a)[4], unsigned b0,
                                        unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline void mma_m16n8k16_bf16(float (&acc)[4], const unsigned (&a)[4], unsigned b0,
                                         unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline void mma_m16n8k8_tf32(float (&acc)[4], const unsigned (&a)[4], unsigned b0,
                                        unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ inline void mma_m16n8k4_f64(double (&acc)[4], double a0, double a1, double b) {
  asm volatile(
      "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 "
      "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(acc[0]), "+d"(acc[1]), "+d"(acc[2]), "+d"(acc[3])
      : "d"(a0), "d"(a1), "d"(b));
}

// Half of that: the first eight rows.
__device__ inline void mma_m8n8k4_f64(double& sum0, double& sum1, double a, double b) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
               : "+d"(sum0), "+d"(sum1)
               : "d"(a), "d"(b));
}

__device__ inline size_t add_s64(size_t a, size_t b) {
  size_t sum;
  asm("add.s64 %0, %1, %2;" : "=l"(sum) : "l"(a), "l"(b));
  return sum;
}

__device__ inline float max_nan_f32(float a, float b) {
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

__device__ inline float min_nan_f32(float a, float b) {
  float smaller;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(smaller) : "f"(a), "f"(b));
  return smaller;
}

__device__ inline float ex2_approx_ftz_f32(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

__device__ inline float rcp_approx_ftz_f32(float value) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(value));
  return reciprocal;
}

__device__ inline float cvt_f32_f16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short cvt_rn_f16_f32(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline unsigned short cvt_rn_bf16_f32(float value) {
  unsigned short bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Two elements of the 16-bit type T in one word. RELU makes a negative one zero, and keeps a NaN.
template <class T, bool RELU>
__device__ unsigned cvt_rn_x2_f32(float low, float high) {
  unsigned pair;
#define CVT(FORM) asm("cvt.rn" FORM "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low))
  if constexpr (IS_SAME<T, Float16> && !RELU) CVT(".f16");
  if constexpr (IS_SAME<T, Float16> && RELU) CVT(".relu.f16");
  if constexpr (IS_SAME<T, Bfloat16> && !RELU) CVT(".bf16");
  if constexpr (IS_SAME<T, Bfloat16> && RELU) CVT(".relu.bf16");
#undef CVT
  return pair;
}

__device__ inline unsigned cvt_rna_tf32_f32(float value) {
  unsigned bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

__device__ inline unsigned cvt_rn_tf32_f32(float value) {
  unsigned bits;
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

}  // namespace ptx
